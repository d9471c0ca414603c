"""No size is refused. Each call is compiled for each kind of target, and is not run."""

import numpy as np
import pytest
from helpers import slow

from tilewright import ops
from tilewright.ops import dispatch


def heads(dtype, dim, value_dim):
    q, k, v, dout = (1, 2, 300, dim), (1, 1, 300, dim), (1, 1, 300, value_dim), (1, 2, 300, value_dim)
    options = {"causal": True, "scale": -1}
    return slow("attention", dtype, [q, k, v], options), slow("attention_backward", dtype, [dout, q, k, v], options)


def experts(dtype, count, top_k, dim, hidden):
    shapes = (3, dim), (dim, count), (count, dim, hidden), (count, hidden, dim)
    return slow("moe", dtype, shapes, {"top_k": top_k})


CALLS = [
    *heads("float16", 255, 255),
    *heads("bfloat16", 576, 512),
    *heads("float32", 512, 512),
    *heads("float32", 7, 20_001),
    experts("float16", 384, 8, 7168, 64),
    experts("float32", 128, 128, 33, 100_001),
    experts("bfloat16", 20_001, 3000, 8, 8),
    slow("matmul", "int8", [(4097, 4095), (4095, 4099)], {}),
    slow("matmul", "float32", [(70_000, 1, 3), (70_000, 3, 5)], {}),
    slow("conv2d", "float32", [(1, 64, 64, 1025), (31, 31, 1025, 127)], {}),
    slow("conv2d", "float16", [(1, 8, 8, 140_000), (3, 3, 2, 70_000)], {"groups": 70_000}),
    slow("conv2d", "bfloat16", [(1, 300, 300, 5), (255, 255, 1, 5)], {"groups": 5}),
    slow("softmax", "bfloat16", [(3, 30_000_001)], {}),
    slow("layer_norm", "float16", [(3, 30_000_001), (30_000_001,), (30_000_001,)], {}),
    slow("layer_norm_backward", "float32", [(3, 30_000_001), (3, 30_000_001), (30_000_001,)], {}),
    *(slow("fft", "complex64", [(1, n)], {}) for n in (2048, 1 << 24, 7**8, 2_097_169)),
]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_86", "cuda:sm_90a", "hip:gfx942", "hip:gfx950"])
@pytest.mark.parametrize(("name", "dtype", "shapes", "options"), CALLS)
def test_any_size_compiles(monkeypatch, target, name, dtype, shapes, options):
    kernels = []

    def compile_only(*given, compiled=dispatch.compiled):
        kernels.append(compiled(*given))
        return lambda *_: None

    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "compiled", compile_only)
        getattr(ops, name)(*(np.empty(shape, dtype) for shape in shapes), **options, target=target)
    assert kernels and all(kernel.get_kernel_source() for kernel in kernels)
