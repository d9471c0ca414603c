"""Tuned operators, and `tilewright tune`."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from searches import Scripted

import tilewright as tw
from tilewright import ops
from tilewright.caching import BoundedCache
from tilewright.cli import tune
from tilewright.cli.comparison import noise
from tilewright.cli.main import main
from tilewright.ops import dispatch
from tilewright.profiling.hardware import Site
from tilewright.tuning import file
from tilewright.tuning.file import Entry
from tilewright.tuning.options import Options

SAMPLE = Path(__file__).parents[1] / "tuning" / "samples" / "tuning-v1.json"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(dispatch, "_plans", BoundedCache(64))
    return tmp_path / "tuning.json"


@pytest.fixture
def builds(monkeypatch):
    """The tile and the schedule of each kernel that a planner asks for."""
    seen, compiled = [], dispatch.compiled

    def watch(program, parameters, target, schedule):
        seen.append((next((p for p in parameters if isinstance(p, ops.tiles.Tile)), None), schedule))
        return compiled(program, parameters, target, schedule)

    monkeypatch.setattr(dispatch, "compiled", watch)
    return seen


def planned(function):
    """A function's result, and its first call of an operator."""
    dispatch._plans.clear()
    dispatch.call_watchers.append((calls := []).append)
    try:
        return function(), calls[0]
    finally:
        dispatch.call_watchers.pop()


def test_the_sample_steers_matmul_on_its_own_hardware_only(path, builds):
    a, b = noise(96, 64), noise(80, 64).T
    _, entry = file.read(SAMPLE).values()
    for hardware in (entry.hardware + " or so", Site("cpu").hardware()):
        file.add(path, replace(entry, hardware=hardware))
        found, _ = planned(lambda: ops.matmul(a, b, activation="relu"))
        np.testing.assert_allclose(found, np.maximum(a @ b, 0), atol=1e-4)
    ops.matmul(a, b)
    own, tuned, other_options = builds
    assert tuned == (own[0]._replace(rows=24, columns=48, depth=32), tw.Schedule(coalesce=False))
    assert own == other_options and own[1] == tw.Schedule()
    path.write_text("A planned call does not look at the file again.")
    ops.matmul(a, b)


CALLS = {
    "matmul": lambda: ops.matmul(noise(2, 13, 37), noise(2, 37, 29), bias=noise(29)),
    "conv2d": lambda: ops.conv2d(noise(2, 7, 6, 5), noise(3, 3, 5, 9), padding=1),
    "deep conv2d": lambda: ops.conv2d(noise(1, 4, 4, 220), noise(3, 3, 220, 9), padding=(1, 1)),
    "depthwise": lambda: ops.conv2d(noise(1, 7, 9, 12), noise(3, 3, 1, 12), groups=12),
    "attention": lambda: ops.attention(*noise(3, 1, 2, 27, 8), causal=True),
    "softmax": lambda: ops.softmax(noise(13, 21)),
    "layer_norm": lambda: ops.layer_norm(noise(13, 21), *noise(2, 21)),
    "layer_norm_backward": lambda: ops.layer_norm_backward(*noise(2, 13, 21), noise(21)),
    "add": lambda: ops.add(noise(13, 21), noise(21)),
    "transpose": lambda: ops.transpose(noise(13, 21)),
    "fft": lambda: ops.fft(noise(3, 32).view(np.complex64)),
}


@pytest.mark.parametrize(
    "name", [name if name in ("matmul", "conv2d") else pytest.param(name, marks=pytest.mark.slow) for name in CALLS]
)
def test_any_tile_in_the_file_gives_the_right_result(path, builds, name):
    expected, call = planned(CALLS[name])
    config = {"rows": 5, "columns": 7, "depth": 11, "schedule": {"store_cache": "cs"}}
    file.add(path, Entry(*tune.key_of(call), config, 1))
    found, _ = planned(CALLS[name])
    tile, schedule = builds[-1]
    assert schedule.store_cache == "cs" and (name == "fft" or tile.rows == 5)
    for ours, exact in zip(*(x if isinstance(x, tuple) else [x] for x in (found, expected)), strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-4)


@pytest.mark.parametrize("config", [{"rows": 0}, {"rows": "8"}, {"height": 8}, {"schedule": {"coalesce": 3}}])
def test_a_bad_entry_is_named(path, config):
    _, call = planned(CALLS["transpose"])
    file.add(path, Entry(*tune.key_of(call), config, 1))
    with pytest.raises(tw.ArgumentError, match=r"tuning\.json has a bad entry for transpose\(x=float32\[13, 21\]\)"):
        planned(CALLS["transpose"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("milliseconds", "config"), [(0.99, {}), pytest.param(0.9, {"rows": 32}, marks=pytest.mark.slow)]
)
def test_an_operator_keeps_its_own_tile_unless_it_is_clearly_beaten(path, milliseconds, config):
    _, call = planned(CALLS["softmax"])
    better = tune.Rehearsal(call, {"rows": 32}).recipe().digest()
    executor = Scripted(lambda job: milliseconds if job.recipe.digest() == better else 1)
    entry = tune.tune_call(call, Options(0, 1, executor=executor), ["tile"])
    assert (entry.config, entry.reference_milliseconds) == (config, 1)


@pytest.mark.slow
def test_the_command_tunes_the_calls_of_a_script(path, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TILEWRIGHT_TUNING_FILE")
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    (script := tmp_path / "model.py").write_text(
        "import sys, numpy as np, tilewright as tw\n"
        "x = np.ones((int(sys.argv[2]), 4), np.complex64)\n"
        "assert tw.ops.fft(x)[0, 0] == 4 and tw.ops.fft(x, out=x)[0, 0] == 4\n"
    )
    for said in (" ms", "already tuned"):
        dispatch._plans.clear()
        main(["tune", "--file", str(path), str(script), "--rows", "3"])
        report, advice = capsys.readouterr().out.splitlines()
        assert report.startswith("fft(x=complex64[3, 4]") and said in report and f"FILE={path}" in advice
    assert [key.kernel for key in file.read(path)] == ["ops.fft"]


@pytest.mark.slow
def test_the_command_tunes_the_benchmarks_shapes(path, capsys):
    main(["tune", "matmul", "--match", "256³"])
    assert [key.arguments for key in file.read(path)] == ["a=float32[256, 256], b=float32[256, 256]"]
    assert "The results are in" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [(["gemm"], "no benchmark for 'gemm'"), (["gone.py"], "no file"), (["add", "--file", "."], "cannot write")],
)
def test_the_command_refuses_bad_input_before_it_searches(path, words, message):
    with pytest.raises(SystemExit, match=message):
        main(["tune", *words])
    assert not path.exists()
