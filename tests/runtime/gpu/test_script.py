"""benchmarks/gpu.py, as far as the stand-in can take it."""

import importlib
import json
from pathlib import Path

import pytest
from stand_in.model import LAUNCH_MS

pytestmark = pytest.mark.gpu


@pytest.fixture
def script(machine, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("gpu")


@pytest.mark.parametrize("operators", [["add"], pytest.param([], marks=pytest.mark.slow, id="all")])
def test_it_checks_and_times(script, operators, tmp_path, capfd):
    status = script.main([*operators, "--small", "--no-tests", "--json", str(tmp_path / "results.json")])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert status == 0, results
    assert {result["operator"] for result in results} == set(operators or script.cases(True))
    assert all(result["kernel_seconds"]["Tilewright"] >= LAUNCH_MS / 1e3 for result in results)
    assert all(len(result["call_seconds"]) > 1 for result in results)
    assert "| add | 4×64 | 2000.0 µs |" in capfd.readouterr().out


def test_a_wrong_result_is_not_timed(script, monkeypatch, capfd):
    monkeypatch.setattr("tilewright.ops.add", lambda a, b: a - b)
    assert script.main(["add", "--small", "--no-tests"]) == 1
    assert "Tilewright failed: ArithmeticError: off by" in capfd.readouterr().out
