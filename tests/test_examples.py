"""The examples check their own results, so running them is the test."""

import runpy
from pathlib import Path

import pytest

# The quickstart is left out because it is large and times itself.
EXAMPLES = sorted(path for path in (Path(__file__).parents[1] / "examples").glob("*.py") if path.stem != "quickstart")


@pytest.mark.parametrize("target_name", ["cpu", "interpret", "sim:sm_80", "sim:sm_90a"])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_passes_its_own_check(example, target_name, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_TARGET", target_name)
    runpy.run_path(str(example), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == 1
