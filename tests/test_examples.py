"""The examples check their own results, so running them is the test."""

import runpy
from pathlib import Path

import pytest
from exported import needs_cc
from helpers import slow

FOLDER = Path(__file__).parents[1] / "examples"
# Two are large and time themselves, and one needs a model.
EXAMPLES = sorted(path for path in FOLDER.glob("*.py") if path.stem not in ("quickstart", "transformer", "llama"))


@pytest.mark.parametrize("target_name", ["cpu", "interpret", *map(slow, ["sim:sm_80", "sim:sm_90a", "sim:gfx942"])])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_passes_its_own_check(example, target_name, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_TARGET", target_name)
    runpy.run_path(str(example), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == 1


@needs_cc
def test_a_c_program_calls_an_exported_kernel(capsys):
    runpy.run_path(str(FOLDER / "c" / "dense.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "dense: all 51200 results match C's",
        "A wrong shape is refused: dense: `y`: expected shape (batch=100, 512), got (99, 512)",
    ]


@pytest.mark.slow
def test_a_small_transformer_matches_pytorch(capsys):
    runpy.run_path(str(FOLDER / "transformer.py"))["main"](
        vocabulary=50, context=40, width=32, heads=2, layers=2, repeats=1
    )
    assert "match PyTorch's" in capsys.readouterr().out
