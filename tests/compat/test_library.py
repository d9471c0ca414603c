"""A library's own GPU test suite, run and race-checked as docs/tilelang.md says."""

import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

LIBRARY = """
import tilelang
import tilelang.language as T

VERSION = tilelang.contrib.nvcc.get_target_compute_version()
if VERSION != "9.0":
    raise ImportError("this library needs Hopper")


@tilelang.jit(out_idx=-1, target="cuda", pass_configs={"tl.disable_thread_storage_sync": True})
def reversing(has_barrier):
    @T.prim_func
    def main(X: T.Tensor(64), Y: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            tile, thread = T.alloc_shared(64, "float32"), T.get_thread_binding()
            tile[thread] = X[thread]
            if has_barrier:
                T.sync_threads()
            Y[thread] = tile[63 - thread]

    return main


def reverse(x, has_barrier=True):
    if not x.is_cuda:
        raise ValueError("expected a CUDA tensor")
    return reversing(has_barrier)(x)
"""

SUITE = """
import pytest
import torch
from library import reverse

pytestmark = pytest.mark.skipif(torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")


@pytest.mark.parametrize("has_barrier", [True, False], ids=["sound", "racy"])
def test_reverse(has_barrier):
    x = torch.randn(64, device="cuda")
    torch.testing.assert_close(reverse(x, has_barrier), x.flip(0))


def test_host_tensors_are_refused():
    with pytest.raises(ValueError, match="CUDA"):
        reverse(torch.ones(64))
"""

RUN = ["tilewright", "run"]


@pytest.mark.parametrize(
    ("words", "conftest", "summary"),
    [
        ([*RUN, "--gpu", "h100", "-m", "pytest", "-k", "not racy"], False, "2 passed"),
        ([*RUN, "--target", "interpret", "-m", "pytest", "-n", "1"], False, "KernelError: race.*1 failed, 2 passed"),
        ([*RUN, "--target", "sim:sm_90a", "-m", "pytest"], True, "KernelError: race.*1 failed, 2 passed"),
        (["pytest", "-k", "not racy"], True, "2 passed"),
    ],
    ids=["command", "checker and xdist", "simulator and conftest", "conftest"],
)
def test_a_suite_for_hopper(tmp_path, words, conftest, summary):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "test_suite.py").write_text(SUITE)
    if conftest:
        (tmp_path / "conftest.py").write_text("import tilewright as tw\ntw.compat.install()")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    line = [sys.executable, "-m", *words]
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert re.search(summary, done.stdout, re.DOTALL), done.stdout + done.stderr
