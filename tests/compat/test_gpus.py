"""Choosing the GPU that the CPU stands in for."""

import pytest

import tilewright as tw
from tilewright.compat.device import choose, imitated_gpu
from tilewright.compat.gpus import architecture_of
from tilewright.config import defaults
from tilewright.runtime.target import TARGETS, architecture_named


@pytest.fixture(autouse=True)
def nothing_is_chosen(monkeypatch):
    monkeypatch.setattr(defaults, "forced_target", None)
    monkeypatch.setenv("TILEWRIGHT_GPU", "")


@pytest.mark.parametrize("target", [target for target in TARGETS if target.startswith("sim:")])
def test_a_simulator_implies_a_gpu_with_the_limits_that_it_enforces(target):
    choose(target, None)
    gpu, architecture = imitated_gpu(), architecture_named(target.removeprefix("sim:"))
    assert architecture_of(gpu) == architecture.name.removesuffix("a")
    assert (gpu.shared_memory_per_block_optin, gpu.warp_size) == (architecture.max_shared_bytes, architecture.lanes)
    assert architecture.name.startswith((f"sm_{gpu.major}{gpu.minor}", f"gfx{gpu.major}{gpu.minor}"))


def test_a_later_choice_changes_only_what_it_names(monkeypatch):
    assert "H100" in imitated_gpu().name
    choose("interpret", "A100")
    choose(None, None)
    assert defaults.forced_target == "interpret" and "A100" in imitated_gpu().name
    monkeypatch.setenv("TILEWRIGHT_GPU", "")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sim:gfx942")
    choose("auto", None)
    assert "MI300X" in imitated_gpu().name


@pytest.mark.parametrize(
    ("target", "gpu", "message"),
    [
        ("sim:sm_80", "h100", "simulates sm_80, which the GPU h100 is not"),
        ("sim:sm_86", "a100", "simulates sm_86"),
        ("cuda", "h100", "runs on a real GPU"),
        (None, 100, "gpu=100 is not available"),
    ],
)
def test_a_contradiction_is_refused_and_changes_nothing(target, gpu, message):
    with pytest.raises(tw.ArgumentError, match=message):
        choose(target, gpu)
    assert defaults.forced_target is None and "H100" in imitated_gpu().name
