"""A quick, seeded search on every target, and planted faults that show what a search can find."""

import runpy

import pytest
from fuzz.search import failure

import tilewright as tw
from tilewright.ir import build
from tilewright.passes import fuse_loops, lookahead, trim_products


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_matches_the_interpreter(target, seed):
    if target == "interpret":
        pytest.skip("it is the oracle")
    assert failure(seed, [target]) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "wrong", "target"),
    [
        (fuse_loops, "_belongs_to_one_iteration", lambda *_: True, "cpu"),
        (
            trim_products,
            "_remaining",
            lambda box, axis: build.sub(build.sub(box.buffer.shape[axis], box.origin[axis]), 1),
            "cpu",
        ),
        (lookahead.Planner, "_tile_obstacle", lambda *_: None, "sim:sm_80"),
    ],
    ids=["fusion", "trimming", "pipelining"],
)
def test_a_planted_fault_is_found_and_shrunk_to_a_script_that_fails(owner, name, wrong, target, monkeypatch, tmp_path):
    monkeypatch.setattr(owner, name, wrong)
    script = next(filter(None, (failure(seed, [target]) for seed in range(100))))
    (tmp_path / "failure.py").write_text(script)
    assert len(script.splitlines()) < 75
    with pytest.raises((AssertionError, tw.Error)):
        runpy.run_path(str(tmp_path / "failure.py"))
