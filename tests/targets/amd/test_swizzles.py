import numpy as np
import pytest

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.expressions import Var
from tilewright.ir.layouts import XorSwizzle
from tilewright.targets.amd.swizzles import by_lane
from tilewright.targets.gpu.shared_memory import swizzled


@pytest.mark.parametrize("seed", range(40))
def test_the_expression_for_a_swizzle_agrees_with_its_definition_and_it_is_its_own_inverse(seed):
    random, thread = np.random.default_rng(seed), Var("thread", limits=(0, 63))
    swizzle = XorSwizzle(128, tuple(int(mask) for mask in random.integers(0, 16, 4) * 8))
    steps, constant = random.choice([2, 8, 24, 64, 96, 256, 2048, -16], 2).tolist(), int(random.integers(600)) * 8
    parts = Affine.of(build.floormod(thread, 8)), Affine.of(build.floordiv(thread, 8))
    offset = parts[0] * steps[0] + parts[1] * steps[1] + constant
    plain = by_lane(offset.expr, thread).tolist()
    found = by_lane(swizzled(swizzle, offset, Facts()).expr, thread).tolist()
    assert found == [*map(swizzle.of, plain)] and [*map(swizzle.of, found)] == plain
