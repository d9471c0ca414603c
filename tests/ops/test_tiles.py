"""The tiles that large problems get on a GPU, and frozen weights on a CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same, slow, whole

from tilewright import ops
from tilewright.ir.dtypes import FLOAT32
from tilewright.ops import dispatch, tiles
from tilewright.targets.cpu.isa import instruction_sets
from tilewright.targets.cpu.microkernel import panel_vectors
from tilewright.targets.nvidia import ptxas


def empty(*shape, dtype="float16"):
    return np.empty(shape, dtype)


def saved(dim):
    return {"result": empty(1, 2, 2048, dim), "lse": empty(1, 2, 2048, dtype="float32")}


@pytest.mark.parametrize(
    ("operator", "arguments", "options"),
    [
        (ops.attention, [empty(1, 2, 2048, 128)] * 3, {"causal": True}),
        slow(ops.conv2d, [empty(2, 56, 56, 128), empty(3, 3, 128, 256)], {"padding": 1, "activation": "relu"}),
        slow(ops.matmul, [empty(4096, 1024), empty(4096, 1024).T], {"activation": "gelu"}),
        slow(ops.matmul, [empty(1536, 1024, dtype="bfloat16"), empty(1024, 1536, dtype="bfloat16")], {}),
        slow(ops.matmul, [empty(128, 65536), empty(65536, 128)], {}),
        slow(ops.matmul, [empty(4000, 2048).T, empty(4000, 2048)], {}),
        slow(ops.matmul, [empty(512, 1024, dtype="float32"), empty(4096, 1024).T], {}),
        slow(ops.conv2d, [empty(1, 14, 14, 256), empty(3, 3, 256, 256)], {"padding": 1}),
        slow(ops.conv2d, [empty(2, 24, 16, 96), empty(1, 3, 96, 96)], {"padding": (0, 2), "dilation": 2}),
        *(slow(ops.attention, [empty(1, 2, 2048, dim)] * 3, {}) for dim in (64, 256)),
        *(
            slow(ops.attention_backward, [empty(1, 2, 2048, dim)] * 4, {"causal": True, **saved(dim)})
            for dim in (64, 128)
        ),
    ],
)
def test_nothing_spills_and_every_copy_is_asynchronous(gpu, monkeypatch, operator, arguments, options):
    class Compiled(Exception):
        pass

    def compile_only(*given, compiled=dispatch.compiled):
        raise Compiled(compiled(*given))

    with monkeypatch.context() as patch, pytest.raises(Compiled) as caught:
        patch.setattr(dispatch, "compiled", compile_only)
        operator(*arguments, **options, target=gpu)
    report = caught.value.args[0].explain().to_dict()
    assert {launch["spilled_bytes"] for launch in report["launches"]} == {0}
    assert not [
        warning for warning in report["warnings"] if warning["kind"] in ("synchronous copy", "stages", "assembler")
    ]
    if gpu == "sim:sm_90a":
        assert "serialized" not in ptxas.assemble(caught.value.args[0].get_kernel_source(), "sm_90a").log


@pytest.mark.parametrize("size", [4096, slow(1536)])
def test_a_large_products_tile_on_a_small_one(gpu, monkeypatch, size):
    tile = tiles.matmul(tiles.GpuTraits("gfx" in gpu, "90a" in gpu, 163 << 10, 108), 1, size, size, size, 2, True)
    monkeypatch.setattr(tiles, "matmul", lambda *_: tile)
    a, b = whole((100, 200), "float16"), whole((264, 200), "float16", 1).T
    assert_same(ops.matmul(a, b, target=gpu), (a.astype("f") @ b.astype("f")).astype("float16"))


def test_a_gemms_tile_follows_the_multiprocessors_and_their_waves():
    def tile(multiprocessors, m, n):
        return tiles.matmul(tiles.GpuTraits(False, True, 227 << 10, multiprocessors), 1, m, n, 4096, 2, False)[:2]

    assert tile(132, 4096, 4096) == tile(132, 1408, 3072) == (128, 256)
    assert tile(114, 1408, 3072) != (128, 256)  # 132 such blocks would make a second wave of 18.
    assert tile(132, 512, 1024) == (64, 64) and tile(16, 512, 1024) == (128, 256)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_a_frozen_weights_panels_are_the_micro_kernels(name, monkeypatch):
    """Otherwise each call would pack them again."""
    monkeypatch.setattr(tiles, "this_cpu", lambda: SimpleNamespace(best=name))
    isa = instruction_sets()[name]
    for columns in (3, 24, 40, 64, 96, 160, 1000):
        tile, width = tiles.in_panels(tiles.Tile(0, 128, 256), 197, columns, 4)
        assert panel_vectors(tile.rows, width, FLOAT32, isa) * isa.lanes == width < columns + 32
