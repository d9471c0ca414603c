"""Which loops count as waits between blocks."""

import pytest

import tilewright.language as T
from tilewright.analysis.waits import waits_between_blocks


@T.macro
def spin(b, i: T.Ref, A, B):
    while T.atomic_load(A[b - 1]) < B[b]:
        pass


@T.macro
def plain_spin(b, i: T.Ref, A, B):
    while i == 0:
        i = A[0]


@T.macro
def spin_that_counts(b, i: T.Ref, A, B):
    while T.atomic_load(A[0]) == 0:
        i += 1
        B[b] = i


@T.macro
def spin_that_signals(b, i: T.Ref, A, B):
    while T.atomic_load(A[0]) == 0:
        T.atomic_add(B[0], 1)
    while T.atomic_load(B[0]) == 0:
        pass


@T.macro
def plain_spin_with_a_limit(b, i: T.Ref, A, B):
    while A[b - 1] == 0 and i < 1000:
        i += 1
    A[b] = 1


@T.macro
def counting_lock(b, i: T.Ref, A, B):
    while T.atomic_add(A[0], 1, return_prev=True) != 0:
        T.atomic_add(A[0], -1)


@T.macro
def spin_lock(b, i: T.Ref, A, B):
    while T.atomic_max(A[i], 1, return_prev=True) == 1:
        pass


@T.macro
def climbs_by_itself(b, i: T.Ref, A, B):
    while i < 100:
        i = T.atomic_load(A[0])
        T.atomic_max(A[0], i + 1)


@T.macro
def work_queue(b, i: T.Ref, A, B):
    while i < 8:
        i = T.atomic_add(A[0], 1, return_prev=True)
        B[i] = b


@T.macro
def search(b, i: T.Ref, A, B):
    while A[i] < A[b]:
        i += 1
    B[b] = i


@T.macro
def in_its_own_part(b, i: T.Ref, A, B):
    while A[b] > 1:
        A[b] //= 2


@T.macro
def atomics_that_decide_nothing(b, i: T.Ref, A, B):
    while i < 8:
        B[i] = T.atomic_max(A[i], b, return_prev=True)
        i += 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (spin, ["A settles"]),
        (plain_spin, ["A settles"]),
        (spin_that_counts, ["A settles"]),
        (spin_that_signals, ["A moves", "B settles"]),
        (plain_spin_with_a_limit, ["A moves"]),
        (counting_lock, ["A moves"]),
        (spin_lock, ["A settles"]),
        (climbs_by_itself, ["A moves"]),
        (work_queue, []),
        (search, []),
        (in_its_own_part, []),
        (atomics_that_decide_nothing, []),
    ],
)
def test_a_loop_is_a_wait_if_another_block_may_end_it(body, expected):
    @T.prim_func
    def kernel(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
        with T.Kernel(8, threads=1) as b:
            i = T.alloc_var("int32", 0)
            body(b, i, A, B)

    (launch,) = kernel.function.body
    waits = waits_between_blocks(launch).values()
    found = [" ".join([*(tensor.name for tensor in w.buffers), "settles" if w.settles else "moves"]) for w in waits]
    assert (found, launch.progress) == (expected, "ordered" if expected else "independent")
