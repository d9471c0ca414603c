"""A quick, seeded search on every target, and planted faults that show what a search can find."""

import runpy

import pytest
from fuzz.mutations import crash
from fuzz.programs import generate
from fuzz.search import SAME, TOO_LARGE, failing_script, outcomes, shrink

import tilewright as tw
from tilewright.ir import build
from tilewright.ir.dependences import Dependences
from tilewright.passes import lookahead, trim_products


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_matches_the_interpreter(target, seed):
    if target == "interpret":
        pytest.skip("it is the oracle")
    assert outcomes(generate(seed), [target])[target] in (SAME, TOO_LARGE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "wrong", "target"),
    [
        (Dependences, "overwrites", lambda *_: False, "cpu"),
        (
            trim_products,
            "_remaining",
            lambda box, axis: build.sub(build.sub(box.buffer.shape[axis], box.origin[axis]), 1),
            "cpu",
        ),
        (lookahead.Planner, "_tile_obstacle", lambda *_: None, "sim:sm_80"),
    ],
    ids=["forwarding", "trimming", "pipelining"],
)
def test_a_planted_fault_is_found_and_shrunk_to_a_script_that_fails(owner, name, wrong, target, monkeypatch, tmp_path):
    monkeypatch.setattr(owner, name, wrong)
    found = ((program, outcomes(program, [target])[target]) for program in map(generate, range(100)))
    program, fault = next(pair for pair in found if pair[1] not in (SAME, TOO_LARGE))
    script = failing_script(shrink(program, target, fault), target, fault)
    (tmp_path / "failure.py").write_text(script)
    assert len(script.splitlines()) < 75
    with pytest.raises((AssertionError, tw.Error)):
        runpy.run_path(str(tmp_path / "failure.py"))


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_a_damaged_program_gets_one_of_our_errors():
    assert not any(crash(seed, "cpu") for seed in range(30))
