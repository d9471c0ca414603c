"""Each fault is reported with its lines, block and index, and its nearest correct relative is not."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from helpers import noise, refused

import tilewright as tw
import tilewright.language as T

Vector = T.Tensor(64)


def check(func, *, manual_barriers=False):
    func = T.PrimFunc(replace(func.function, manual_barriers=manual_barriers))
    return tw.compile(func, -1, target="interpret")(noise(64))


def test_an_accumulator_that_was_never_cleared():
    with refused(r"acc\[\d, \d\] is uninitialised where it is read, in block \(0,\)(.|\n)*T.copy\(acc", tw.KernelError):

        @T.prim_func
        def kernel(X: Vector, Out: T.Tensor((8, 8))):
            with T.Kernel(1):
                x, acc = T.alloc_shared((8, 8), "float32"), T.alloc_fragment((8, 8), "float32")
                T.copy(T.reshape(X, (8, 8)), x)
                T.gemm(x, x, acc)  # here
                T.copy(acc, Out)

        check(kernel)


def test_an_uninitialised_margin_is_a_fault_only_if_it_matters():
    def partly_filled(size):
        @T.prim_func
        def kernel(X: Vector, Out: T.Tensor(size)):
            with T.Kernel(1):
                tile, doubled = T.alloc_shared(64, "float32"), T.alloc_fragment(64, "float32")
                T.copy(X[0:50], tile[0:50])
                for i in T.Parallel(64):
                    doubled[i] = tile[i] * 2
                T.copy(doubled, Out[0])

        return kernel

    assert (check(partly_filled(50)) == noise(64)[:50] * 2).all()
    with pytest.raises(
        tw.KernelError, match=r"tile\[50\] is uninitialised(.|\n)*doubled\[i\] = tile(.|\n)*stored in Out"
    ):
        check(partly_filled(51))


def test_an_uninitialised_local_decides_a_branch():
    with refused(r"mine\[1\] is uninitialised", tw.KernelError):

        @T.prim_func
        def kernel(X: Vector, Out: Vector):
            with T.Kernel(1, threads=64):
                tx, mine = T.get_thread_binding(), T.alloc_local(2, "float32")
                mine[0] = X[tx]
                if mine[tx // 63] > 0:  # here
                    Out[tx] = 1

        check(kernel)


def test_an_index_outside_a_tile():
    with refused(r"index \(64,\) is outside the 64 tile tile, in block \(1,\)", tw.KernelError):

        @T.prim_func
        def kernel(X: Vector, Out: T.Tensor((2, 64))):
            with T.Kernel(2) as b:
                tile = T.alloc_shared(64, "float32")
                T.copy(X, tile)
                for i in T.Parallel(64):
                    Out[b, i] = tile[i + 1] if i < 63 else tile[i + b * (X[0] == X[0])]  # here

        check(kernel)


def in_parallel(body):
    @T.prim_func
    def kernel(X: Vector, Out: Vector):
        with T.Kernel(1):
            T.copy(X, Out)
            for i in T.Parallel(64):
                body(X, Out, i)

    return kernel


def store(buffer, index, value):
    buffer[index] = value


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda X, Out, i: store(Out, i // 4, X[i]), r"Out\[0\]: iteration \(0\) and iteration \(3\) write different"),
        (
            lambda X, Out, i: store(Out, i, Out[i + 1]),
            r"Out\[1\]: iteration \(1\) writes it here, and iteration \(0\) reads",
        ),
        (
            lambda X, Out, i: store(Out, i, Out[5] * 2),
            r"Out\[5\]: iteration \(5\) writes it here, and iteration \(\d+\) reads",
        ),
        (
            lambda X, Out, i: (store(Out, i, 1), store(X, i, Out[63 - i])),
            r"iteration \(0\) reads it here, and iteration \(63\) writes",
        ),
        (lambda X, Out, i: (T.atomic_add(Out[0], 1), store(X, i, Out[0])), "reads it here, and .* atomically updates"),
    ],
)
def test_races_between_iterations(body, message):
    with pytest.raises(tw.KernelError, match=f"race on .*{message}"):
        check(in_parallel(body))


@pytest.mark.parametrize(
    "body",
    [
        lambda X, Out, i: store(Out, i, Out[i] * 2),
        lambda X, Out, i: (store(Out, i // 4, 7), store(X, i, Out[i // 4])),
        lambda X, Out, i: T.atomic_add(Out[i // 4], X[i]),
    ],
)
def test_own_elements_equal_values_and_atomics_do_not_race(body):
    assert not np.array_equal(check(in_parallel(body)), noise(64))


def test_a_race_between_blocks_names_both_lines():
    with refused(
        r"Out\[15\]: block \(1,\) reads it here, and block \(0,\) writes it(.|\n)*T.copy\(tile, Out", tw.KernelError
    ):

        @T.prim_func
        def kernel(X: Vector, Out: Vector):
            with T.Kernel(4) as b:
                tile = T.alloc_shared(16, "float32")
                T.copy(X[b * 16], tile)
                tile[0] += Out[b * 16 - 1]  # here
                T.copy(tile, Out[b * 16])

        check(kernel)


@pytest.mark.parametrize("same", [True, False])
def test_blocks_may_write_one_place_only_alike(same):
    @T.prim_func
    def kernel(X: Vector, Out: T.Tensor(16)):
        with T.Kernel(2, 2) as (bx, by):
            T.copy(X[0 if same else by * 16], Out)

    if same:
        assert (check(kernel) == noise(64)[:16]).all()
    else:
        with pytest.raises(tw.KernelError, match=r"race on Out\[0\]: block \(0, 1\) writes it here"):
            check(kernel)


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("barrier", [False, True])
def test_threads_need_a_barrier_unless_the_compiler_adds_it(space, manual, barrier):
    @T.prim_func
    def kernel(X: Vector, Out: Vector):
        scratch = T.alloc_global(64, "float32")
        with T.Kernel(1, threads=64):
            tx, cells = T.get_thread_binding(), T.alloc_shared(64, "float32") if space == "shared" else scratch
            cells[tx] = X[tx]
            if barrier:
                T.sync_threads()
            Out[tx] = cells[63 - tx]

    if barrier or (space == "shared" and not manual):
        assert (check(kernel, manual_barriers=manual) == noise(64)[::-1]).all()
    else:
        with pytest.raises(tw.KernelError, match=r"\[63\]: thread 0 reads it here, and thread 63 writes it"):
            check(kernel, manual_barriers=manual)


def test_no_barrier_fits_inside_one_statement():
    with refused("race on cells.*thread", tw.KernelError):

        @T.prim_func
        def kernel(X: Vector, Out: Vector):
            with T.Kernel(1, threads=64):
                tx, cells = T.get_thread_binding(), T.alloc_shared(64, "float32")
                T.copy(X, cells)
                cells[tx] += cells[(tx + 1) % 64]  # here
                T.copy(cells, Out)

        check(kernel)


@pytest.mark.parametrize(("partner", "is_race"), [(1, False), (31, False), (32, True)])
@pytest.mark.parametrize("space", ["shared", "global"])
def test_a_warp_barrier_orders_only_its_warp(space, partner, is_race):
    @T.prim_func
    def kernel(X: Vector, Out: Vector):
        scratch = T.alloc_global(64, "float32")
        with T.Kernel(1, threads=64):
            tx, cells = T.get_thread_binding(), T.alloc_shared(64, "float32") if space == "shared" else scratch
            cells[tx] = X[tx]
            T.sync_warp()
            mine = cells[tx ^ partner] + 0
            T.sync_warp()
            cells[tx] = mine
            Out[tx] = cells[tx]

    if is_race:
        with pytest.raises(tw.KernelError, match="thread 0 reads it here, and thread 32 writes it"):
            check(kernel, manual_barriers=True)
    else:
        assert (check(kernel, manual_barriers=True) == noise(64)[np.arange(64) ^ partner]).all()


@pytest.mark.parametrize("source", [63, 64])
def test_a_barrier_for_some_threads_orders_only_those(source):
    @T.prim_func
    def kernel(X: Vector, Out: Vector):
        with T.Kernel(1, threads=96):
            tx, cells = T.get_thread_binding(), T.alloc_shared(96, "float32")
            cells[tx] = tx
            if tx < 64:
                T.sync_threads(1, 64)
                Out[tx] = cells[source]

    if source == 64:
        with pytest.raises(tw.KernelError, match="thread 0 reads it here, and thread 64 writes it"):
            check(kernel, manual_barriers=True)
    else:
        assert (check(kernel, manual_barriers=True) == 63).all()


def test_iterations_race_however_far_apart(monkeypatch):
    monkeypatch.setattr("tilewright.interpreter.machine._LANES_AT_ONCE", 16)
    with pytest.raises(tw.KernelError, match=r"iteration \(32\) writes it here, and iteration \(0\) writes"):
        check(in_parallel(lambda X, Out, i: store(Out, i % 32, i)))


@pytest.mark.parametrize(
    ("source", "target", "is_race"),
    [
        (slice(8), slice(8), False),
        (slice(0, 16, 2), slice(1, 16, 2), False),
        (slice(1, 9), slice(8), True),
        (slice(0, 16, 2), slice(8), True),
    ],
)
def test_iterations_race_through_arguments_that_overlap(source, target, is_race):
    strided = T.StridedTensor((8,), (T.dynamic("a"),), "float32"), T.StridedTensor((8,), (T.dynamic("b"),), "float32")

    @T.prim_func
    def kernel(X: strided[0], Y: strided[1]):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Y[i] = X[i] * 2

    memory, compiled = noise(16), tw.compile(kernel, target="interpret")
    if is_race:
        with pytest.raises(tw.KernelError, match=r"race on Y\[\d\]: iteration"):
            compiled(memory[source], memory[target])
    else:
        compiled(memory[source], memory[target])
        assert (memory[target] == noise(16)[source] * 2).all()


@pytest.mark.parametrize(("word", "message"), [(0, None), (1, r"race on \w+\[1\]: block \(1,\) reads it here")])
def test_a_view_of_another_width_races_byte_by_byte(word, message):
    @T.prim_func
    def kernel(Bytes: T.Tensor(8, "uint8"), Out: T.Tensor(1, "int32")):
        with T.Kernel(2) as b:
            if b == 0:
                Bytes[6] = 1
            else:
                Out[0] = T.view(Bytes, (2,), "int32")[word]

    with pytest.raises(tw.KernelError, match=message) if message else nullcontext():
        assert tw.compile(kernel, -1, target="interpret")(np.zeros(8, np.uint8)) == 0


@pytest.mark.parametrize("dtype", ["int4", "int8"])
@pytest.mark.parametrize("filled", [7, 8, 16])
def test_narrow_elements_that_were_never_written(dtype, filled):
    @T.prim_func
    def kernel(X: Vector, Out: T.Tensor(16, "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared(16, dtype)
            if dtype == "int8":
                T.view(tile, (4,), "int32")[0] = 0
            for i in T.Parallel(filled):
                tile[i] = i % 4
                Out[i] = tile[i]
            for i in T.Parallel(7 if filled == 7 else 16):
                Out[i] = tile[i]

    with pytest.raises(tw.KernelError, match="is uninitialised") if filled == 8 else nullcontext():
        assert check(kernel)[:7].tolist() == [0, 1, 2, 3, 0, 1, 2]


def test_an_output_starts_uninitialised():
    with refused(r"Total\[0\] is uninitialised", tw.KernelError):

        @T.prim_func
        def forgetful(X: T.Tensor(10), Total: T.Tensor(1)):
            with T.Kernel(1):
                for i in range(10):
                    Total[0] += X[i]  # here

        tw.compile(forgetful, -1, target="interpret")(np.ones(10, "f"))

    @T.prim_func
    def partial(Y: T.Tensor(3)):
        first, second = T.alloc_global(3), T.alloc_global(3)
        with T.Kernel(1):
            first[0] = 1
            T.copy(first, second)
            Y[0] = second[0]

    np.testing.assert_array_equal(tw.compile(partial, -1, target="interpret")(), [1, 0, 0])


def test_an_endless_loop(monkeypatch):
    monkeypatch.setattr("tilewright.interpreter.machine._MOST_WHILE_ITERATIONS", 50)
    with refused("has made 50 iterations, and may never end", tw.KernelError):

        @T.prim_func
        def kernel(last: T.int32, Out: T.Tensor(1)):
            with T.Kernel(1):
                Out[0] = 0
                while Out[0] != last:  # here
                    Out[0] += 1

        count_to = tw.compile(kernel, -1, target="interpret")
        count_to(-1)
    assert count_to(50).tolist() == [50]
