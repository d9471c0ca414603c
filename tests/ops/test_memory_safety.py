"""Operators on tensors that start or end at an unmapped page. The paths that read in place are the ones at risk."""

import pytest
from guard_pages import against_a_guard_page
from helpers import assert_same, whole

from tilewright import ops
from tilewright.targets.cpu.isa import instruction_sets


def transposed_product(a, b, **options):
    return ops.matmul(a, b.T, **options)


CASES = [
    *((ops.matmul, dtype, [(m, 72), (72, 43)]) for dtype in ("bfloat16", "int8") for m in (2, 32)),
    *((transposed_product, dtype, [(m, 70), (43, 70)]) for dtype in ("float32", "bfloat16") for m in (2, 32)),
    (lambda x, w, **options: ops.conv2d(x, w, padding=2, **options), "float32", [(1, 5, 7, 3), (3, 3, 3, 5)]),
    (ops.attention, "float16", [(1, 1, 1, 10), (1, 1, 70, 10), (1, 1, 70, 10)]),
    (ops.layer_norm, "float16", [(5, 37), (37,), (37,)]),
    (ops.softmax, "float32", [(5, 37)]),
    (ops.transpose, "float16", [(257, 256)]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("operator", "dtype", "shapes"), CASES)
@pytest.mark.parametrize("isa", ["cpu", "cpu:avx2"])
def test_nothing_outside_a_tensor_is_touched(operator, dtype, shapes, isa):
    if isa != "cpu" and not instruction_sets()["avx2"].runs_here:
        pytest.skip("this processor has no AVX2")
    arrays = [whole(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    expected = operator(*arrays, target=isa)
    for at_end in (False, True):
        *inputs, out = (against_a_guard_page(array, at_end) for array in (*arrays, expected * 0))
        assert_same(operator(*inputs, out=out, target=isa), expected)
