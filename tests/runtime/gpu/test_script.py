"""benchmarks/gpu.py, as far as the stand-in can take it."""

import importlib
import itertools
import json
import os
import time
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
    status = script.main(
        [*(operators or script.cases(True)), "--small", "--no-tests", "--json", str(tmp_path / "results.json")]
    )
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


@pytest.mark.slow
def test_every_ragged_case_repeats(script, capfd):
    assert script.main(["races", "--small"]) == 0
    assert capfd.readouterr().out.count("4 calls agree") == len(script.ragged_cases("small"))


def test_one_call_in_many_that_differs_is_found(script):
    contest, calls = script.cases(True)["add"]["4×64"], itertools.count()

    def prepare():
        prepared = contest()
        prepared.ours = lambda a, b: (a + b) * (1.001 if next(calls) == 7 else 1)
        return prepared

    with pytest.raises(ArithmeticError, match="1 of 9 calls"):
        script.repeat(prepare, 9)


def test_a_case_that_hangs_or_dies_spoils_no_other(script, monkeypatch, capfd):
    actions = {"hangs": lambda: time.sleep(60), "dies": lambda: os._exit(1), "works": lambda: {"outcome": "fine"}}
    named = {name: lambda deadline, f=action: script.apart(f, deadline=deadline) for name, action in actions.items()}
    monkeypatch.setattr(script, "parts", lambda _: {"add": named})
    monkeypatch.setattr(script, "CASE_SECONDS", 1)
    monkeypatch.setattr(script, "describe", str)
    assert script.main([]) == 1
    printed = capfd.readouterr().out
    assert all(text in printed for text in ("still running after 1 s", "the process died", "fine"))


@pytest.mark.parametrize(
    ("behaviour", "expected"),
    [
        ("exit 0", "no errors"),
        ("echo Invalid write; exit 1", "exit status 1\nInvalid write"),
        ("echo Error: Device not supported; exit 1", "skipped"),
        ("sleep 60 & wait", "still running"),
    ],
)
def test_the_sanitizers_verdict_is_passed_on(script, monkeypatch, tmp_path, behaviour, expected):
    (program := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{behaviour}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    try:
        found = script.sanitize("memcheck", True, time.monotonic() + (0.2 if "sleep" in behaviour else 30))["outcome"]
    except script.Failure as failure:
        found = str(failure)
    assert expected in found
