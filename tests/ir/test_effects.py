import pytest

import tilewright.language as T
from tilewright.analysis.accesses import accesses
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts


@T.prim_func
def statements(A: T.Tensor((256,)), B: T.Tensor((256,)), where: T.Tensor((1,), "int32")):
    with T.Kernel(2) as b:
        tile = T.alloc_shared(64, "float32")
        T.copy(A[b * 128], tile)
        T.fill(A[b * 128 + 64 : b * 128 + 128], 1)
        for i in T.Parallel(2):
            A[b * 128 + 63 + i] = 2
        T.fill(B, 3)
        A[where[0]] = 4
        B[0] = A[b * 128]


READ_LOW, WRITE_HIGH, WRITE_MIDDLE, WRITE_OTHER, WRITE_ANYWHERE, READ_AGAIN = statements.function.body[0].body[1:]


@pytest.mark.parametrize(
    ("other", "when_disjoint", "when_overlapping"),
    [
        (WRITE_HIGH, False, False),
        (WRITE_MIDDLE, True, True),
        (WRITE_OTHER, False, True),
        (WRITE_ANYWHERE, True, True),
        (READ_AGAIN, False, True),
    ],
)
def test_dependences_are_per_buffer_and_region(other, when_disjoint, when_overlapping):
    facts = Facts().counting(statements.function.body[0].counters)
    first, second = accesses([READ_LOW], facts), accesses([other], facts)
    assert Dependences(True, frozenset()).between(first, second, facts) == when_disjoint
    assert Dependences(False, frozenset()).between(first, second, facts) == when_overlapping
