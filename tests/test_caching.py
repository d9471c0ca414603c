"""In-memory caches keep to their bounds."""

import numpy as np

import tilewright as tw
import tilewright.language as T
from tilewright.caching import BoundedCache
from tilewright.jit import decorator, shortcuts


def test_the_oldest_entry_makes_room():
    cache = BoundedCache(2)
    assert [cache.put(1, "a"), cache.setdefault(2, "b"), cache.setdefault(2, "c"), cache.put(3, "d")] == [*"abbd"]
    assert cache == {2: "b", 3: "d"}


def test_a_function_forgets_its_oldest_kernels_and_compiles_them_again(monkeypatch):
    for module in (decorator, shortcuts):
        monkeypatch.setattr(module, "MAX_KERNELS", 2)

    @tw.jit(out_idx=0, target="interpret")
    def filled(value):
        @T.prim_func
        def fill(X: T.Tensor(4)):
            with T.Kernel(1):
                T.fill(X, value)

        return fill

    first, _, third = map(filled, range(3))
    assert filled(2) is third and filled(0) is not first
    np.testing.assert_array_equal(filled(0)(), np.zeros(4))
