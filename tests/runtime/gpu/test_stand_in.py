"""Runs this folder's tests against the stand-in, each vendor's in a process of its own."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpus import product
from hardware import GPU

import tilewright as tw
from tilewright.targets.amd.linker import find_lld

FOLDER = Path(__file__).parent
ON_COPIES = FOLDER.parents[1] / "ops/test_elementwise.py"

pytestmark = pytest.mark.skipif(GPU is not None, reason="a process has room for one driver")


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in is built with a C compiler")
@pytest.mark.parametrize(
    ("vendor", "marks", "paths"),
    [
        ("cuda", "gpu and not slow", [FOLDER]),
        ("hip", "gpu and not slow", [FOLDER / "test_hip.py"]),
        pytest.param("cuda", "gpu and slow", [FOLDER], marks=pytest.mark.slow),
        pytest.param("cuda", "gpu", [ON_COPIES], marks=pytest.mark.slow),
        pytest.param("hip", "gpu", [FOLDER, ON_COPIES], marks=pytest.mark.slow),
    ],
)
def test_against_the_stand_in(vendor, marks, paths):
    """Most tests do not depend on the vendor, so the second has those among the slow ones."""
    if sys.platform != "linux" or (vendor == "hip" and platform.machine() != "x86_64"):
        pytest.skip("the vendor has no bindings for this platform")
    if vendor == "hip" and not find_lld():
        pytest.skip("ld.lld is not installed")
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "-p", "no:cacheprovider", *paths]
    done = subprocess.run(command, env=os.environ | {"STAND_IN": vendor}, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    ("vendor", "architecture", "message"),
    [
        ("cuda", "sm_80", "there is no NVIDIA driver|finds no GPU"),
        ("hip", "gfx942", "there is no HIP runtime|finds no GPU"),
    ],
)
def test_with_no_gpu_a_named_architecture_compiles_and_nothing_runs(vendor, architecture, message):
    with pytest.raises(tw.DeviceError, match=message):
        tw.compile(product(64, 64, 32), -1, target=vendor)
    kernel = tw.compile(product(64, 64, 32), -1, target=f"{vendor}:{architecture}")
    assert architecture in kernel.get_kernel_source()
    with pytest.raises(tw.DeviceError, match=message):
        kernel(np.ones((64, 32), np.float16), np.ones((32, 64), np.float16))
