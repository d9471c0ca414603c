import numpy as np
import pytest
from helpers import assert_same

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.gpu.simulated import SimulatedAmd
from tilewright.targets.amd.architectures import AmdArchitecture

ROWS, COLUMNS = T.dynamic("rows"), T.dynamic("columns")


@T.prim_func
def number_blocks(Out: T.Tensor((ROWS, COLUMNS), "int32")):
    for _ in T.serial(2):
        with T.Kernel(COLUMNS, ROWS, threads=256) as (bx, by):
            Out[by, bx] += by * COLUMNS + bx + 1


@pytest.mark.parametrize("shape", [(0, 3), (1, 5), (2, 3), (5, 3), (3, 6)])
def test_each_block_runs_once(monkeypatch, shape):
    monkeypatch.setattr(AmdArchitecture, "most_blocks", lambda *_: 5)
    out = np.zeros(shape, "int32")
    tw.compile(number_blocks, target="sim:gfx942")(out)
    assert_same(out, 2 * np.arange(1, out.size + 1, dtype="int32").reshape(shape))


def test_no_launch_has_more_threads_than_amd_can_count(monkeypatch):
    @T.prim_func
    def kernel(Out: T.Tensor(1), rows: T.int32, columns: T.int32):
        with T.Kernel(columns, rows, threads=256):
            Out[0] = 1

    launches, compiled, out = [], tw.compile(kernel, target="sim:gfx942"), np.zeros(1, "f")
    monkeypatch.setattr(SimulatedAmd, "launch", lambda _, program, kernel, blocks, arguments: launches.append(blocks))
    compiled(out, 2**13, 2**12)
    compiled(out, -(2**13), -(2**12))
    with pytest.raises(tw.DeviceError, match="at most 2,147,483,647 blocks on a GPU, and this one has 4,294,967,296"):
        compiled(out, 2**16, 2**16)
    assert launches == [2**24 - 1, 2**24 - 1, 2]
