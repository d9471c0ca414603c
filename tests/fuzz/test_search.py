"""A quick, seeded search on every target, and planted faults that show what a search can find."""

import runpy

import pytest
from exported import needs_cc
from fuzz.mutations import crash
from fuzz.programs import generate
from fuzz.search import SAME, failing_script, outcomes, shrink

import tilewright as tw
from tilewright.analysis import lookahead
from tilewright.analysis.dependences import Dependences
from tilewright.ir import build
from tilewright.passes import software_pipeline
from tilewright.passes.software_pipeline import wait_for
from tilewright.targets.cpu import fuse_loops, merge_steps, trim_gemms
from tilewright.targets.gpu import barriers


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 5)) for seed in range(25)])
def test_a_random_program_matches_the_interpreter(target, seed):
    if target == "interpret":
        pytest.skip("it is the oracle")
    assert outcomes(generate(seed), [target])[target] == SAME


@needs_cc
@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 4, 6, 10])
def test_an_exported_random_program_matches_the_interpreter(seed):
    assert outcomes(generate(seed), ["exported"]) == {"exported": SAME}


def _one_short(box, axis):
    return build.sub(build.sub(box.buffer.shape[axis], box.origin[axis]), 1)


# Each has the seed of the first program that shows it, to save the search.
PLANTED = {
    "forwarding": (Dependences, "overwrites", lambda *_: False, "cpu", 3),
    "trimming": (trim_gemms, "_remaining", _one_short, "cpu", 12),
    "fusion": (fuse_loops, "_commute", lambda *_: True, "cpu", 3),
    "fused reductions": (fuse_loops, "owns", lambda *_: True, "cpu", 59),
    "merging": (merge_steps, "_advances", lambda *_: True, "cpu", 56),
    "look-ahead": (lookahead.Planner, "_tile_obstacle", lambda *_: None, "sim:sm_80", 20),
    "waits": (
        software_pipeline,
        "wait_for",
        lambda copies, groups, at: wait_for(copies, groups + 1, at),
        "sim:sm_80",
        7,
    ),
    "reused addresses": (barriers, "overlap", lambda *_: False, "sim:gfx942", 12),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_and_shrunk_to_a_script_that_fails(name, monkeypatch, tmp_path):
    owner, attribute, wrong, target, first = PLANTED[name]
    monkeypatch.setattr(owner, attribute, wrong)
    found = ((program, outcomes(program, [target])[target]) for program in map(generate, range(first, first + 300)))
    program, fault = next(pair for pair in found if pair[1] != SAME)
    script = failing_script(shrink(program, target, fault), target, fault)
    (tmp_path / "failure.py").write_text(script)
    assert len(script.splitlines()) < 75
    with pytest.raises((AssertionError, tw.Error)):
        runpy.run_path(str(tmp_path / "failure.py"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_a_damaged_program_gets_one_of_our_errors():
    assert not any(crash(seed, "cpu") for seed in range(15))
