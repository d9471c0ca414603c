"""Bad arguments and damaged text."""

import numpy as np
import pytest
from sim.amdgcn.kernels import kernel

import tilewright as tw

GOOD = kernel("v_mov_b32 v2, v0")


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"source": b""}, tw.ArgumentError, "must be a str"),
        ({"source": ""}, tw.ArgumentError, "no kernel"),
        ({"entry": "other"}, tw.ArgumentError, "snippet"),
        ({"args": [None]}, tw.ArgumentError, "takes 2 arguments"),
        ({"args": [None, np.int32(0)]}, tw.ArgumentError, "has 4 bytes"),
        ({"block": (64, 32)}, tw.ArgumentError, "2048 threads"),
        ({"grid": 2**26}, tw.ArgumentError, "grid.x"),
        ({"shared_bytes": 40000}, tw.ArgumentError, "72768 bytes of LDS; on gfx942"),
        ({"args": [None, None]}, tw.KernelError, "null pointer"),
        ({"source": GOOD.replace("gfx942", "gfx1100")}, tw.KernelError, "gfx1100; gfx942 and gfx950 are simulated"),
        ({"source": GOOD.replace("s_endpgm", "")}, tw.KernelError, "run out of its kernel's code"),
        ({"source": GOOD.replace("s_endpgm", "again: s_branch again")}, tw.KernelError, "deadlock"),
        ({"source": GOOD.split(".amdgpu_metadata")[0]}, tw.CompileError, "no .amdgpu_metadata"),
        ({"source": GOOD.replace("sgpr 32", "sgpr x\n.set x, x+1")}, tw.CompileError, "not an integer"),
        ({"source": GOOD + ".zero 1<<40"}, tw.CompileError, "cannot take more"),
    ],
)
def test_a_bad_launch_says_what_is_wrong(changes, error, message):
    launch = {"source": GOOD, "grid": 1, "block": 64, "args": [np.zeros(64, np.uint32), None]} | changes
    with pytest.raises(error, match=message):
        tw.sim.run_amdgcn(**launch)


def test_a_byte_order_mark_and_carriage_returns_change_nothing():
    out = np.zeros(64, np.uint32)
    tw.sim.run_amdgcn("\ufeff" + GOOD.replace("\n", "\r\n"), grid=1, block=64, args=[out, None])
    assert out.tolist() == list(range(64))
