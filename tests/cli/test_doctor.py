"""`tilewright doctor`."""

from types import SimpleNamespace

import pytest

import tilewright as tw
from tilewright.cli import doctor
from tilewright.cli.main import main
from tilewright.runtime.gpu.cuda import CudaGpu
from tilewright.runtime.gpu.hip import HipGpu


@pytest.fixture
def examine(capsys, monkeypatch, cache_folder):
    def absent():
        raise tw.DeviceError("there is no driver", "Install one.")

    for vendor in (CudaGpu, HipGpu):
        monkeypatch.setattr(vendor, "count", absent)

    def run():
        with pytest.raises(SystemExit) as stop:
            main(["doctor"])
        return stop.value.code, capsys.readouterr().out

    return run


def test_what_is_absent_has_a_remedy_and_is_no_failure(examine, monkeypatch, cache_folder):
    installed = doctor._installed
    monkeypatch.setattr(doctor, "_installed", lambda name: installed("no-such-package" if name == "torch" else name))
    status, printed = examine()
    assert status == 0 and "FAILED" not in printed
    for expected in (tw.__version__, "LLVM", str(cache_folder), "right result", "`pip install torch`", "Install one."):
        assert expected in printed


def test_each_fault_is_reported_and_the_other_checks_go_on(examine, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    for name, value in {"NUM_THREADS": "many", "TARGET": "tpu", "CACHE_DIR": str(tmp_path / "file")}.items():
        monkeypatch.setenv(f"TILEWRIGHT_{name}", value)
    status, printed = examine()
    assert status == 1 and "AMD" in printed
    for expected in ("TILEWRIGHT_NUM_THREADS must be", "TILEWRIGHT_TARGET='tpu' is not", "cannot write to"):
        assert f"FAILED: {expected}" in printed


def test_gpus_are_listed_with_their_targets(examine, monkeypatch):
    gpu = SimpleNamespace(properties=SimpleNamespace(multiprocessors=132), architecture=SimpleNamespace(name="sm_90a"))
    monkeypatch.setattr(CudaGpu, "count", lambda: 2)
    monkeypatch.setattr(CudaGpu, "call", lambda name: 12080)
    monkeypatch.setattr(doctor, "gpu_at", lambda place: gpu)
    status, printed = examine()
    assert status == 0 and "CUDA 12.8" in printed and printed.count("its target is cuda:sm_90a") == 2
