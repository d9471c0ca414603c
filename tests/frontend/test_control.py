"""Python inside a kernel."""

import numpy as np
import pytest
from helpers import assert_same, noise, refused

import tilewright as tw
import tilewright.language as T

Integers = T.Tensor(8, "int32")


@pytest.mark.parametrize("bounds", [(0, 5, 1), (2, 11, 3), (9, -4, -5), (3, 3, 1), (5, 0, 2), (0, 5, -1)])
def test_loop_bounds_are_those_of_range(run, bounds):
    @T.prim_func
    def kernel(start: T.int32, stop: T.int32, step: T.int32, Out: T.Tensor(2, "int64")):
        with T.Kernel(1):
            for slot, loop in enumerate([T.serial(start, stop, step), T.unroll(*bounds)]):
                digits = T.alloc_var("int64")
                for i in loop:
                    digits = digits * 100 + i + 50
                Out[slot] = digits

    expected = int("0" + "".join(str(i + 50) for i in range(*bounds)))
    assert run(kernel, *bounds).tolist() == [expected, expected]


@pytest.mark.parametrize("loop", [T.Parallel, T.serial])
def test_control_flow_that_differs_by_iteration(run, loop):
    @T.prim_func
    def kernel(A: T.Tensor(21, "int32"), Out: T.Tensor((3, 21), "int32")):
        with T.Kernel(1):
            T.clear(Out)
            for i in loop(21):
                value, steps = T.alloc_var("int32", A[i]), T.alloc_var("int32")
                while value != 1:
                    value = value // 2 if value % 2 == 0 else 3 * value + 1
                    steps += 1
                    if steps == 15:
                        break
                Out[0, i] = steps
                if A[i] & 1:
                    continue
                for j in range(A[i]):
                    if j % 3 == 0:
                        continue
                    Out[1, i] += j
            for i in loop(21):
                level = T.alloc_var("int32", -1)
                if 3 < A[i] <= 9 and not A[i] == 5:  # noqa: SIM201
                    for j in range(3):
                        level += j
                elif i > 17 or A[0] > 5:
                    level = max(A[i], 20, i) + min(abs(-i), 19) + int(A[i] * 0.5)
                Out[2, i] = level

    def collatz(value, steps=0):
        return steps if value == 1 or steps == 15 else collatz(3 * value + 1 if value % 2 else value // 2, steps + 1)

    a = list(range(1, 22))
    assert run(kernel, np.array(a, np.int32)).tolist() == [
        [collatz(x) for x in a],
        [0 if x % 2 else sum(j for j in range(x) if j % 3) for x in a],
        [2 if x in (4, 6, 7, 8, 9) else max(x, 20) + min(x - 1, 19) + x // 2 if x > 18 else -1 for x in a],
    ]


def test_compile_time_python_stays_python(run):
    @T.prim_func
    def kernel(Out: Integers):
        with T.Kernel(1):
            total, names = 0, {}
            for number in (1, 2, 3, 4, 5):
                if number == 2:
                    continue
                if number > 4:
                    break
                total += number
            if total == 8:
                names["chosen"] = (total and 5) + (0 or 1)
            else:
                undefined_name  # noqa: B018, F821
            for i in T.Parallel(8):
                Out[i] = sum([i * k for k in range(3)]) + names["chosen"] + (1 if total else undefined_name)  # noqa: F821

    assert run(kernel).tolist() == [3 * i + 7 for i in range(8)]


def test_nested_loops_launches_and_vector_moves(run):
    @T.prim_func
    def kernel(A: T.Tensor((6, 12)), Middle: T.Tensor((6, 12)), Out: T.Tensor((6, 12))):
        with T.Kernel(2, 1, 3, threads=(32, 2)) as (bx, by, bz):
            for i in T.Parallel(3):
                row = T.get_block_binding(0) * 3 + i + by
                Middle[row, bz * 4 : bz * 4 + 4] = A[5 - row, bz * 4 : bz * 4 + 4]
        with T.Kernel(1) as (only,):
            T.clear(Out)
            for i in T.Parallel(6):
                scale = Middle[i, 0]
                for j in T.Parallel(i + 3):
                    Out[i, j] = Middle[i, j] * scale
            for i, j in T.grid(2, T.get_block_extent() + 1):
                Out[i + only, 10 + j] = 7

    a = noise((6, 12))
    expected = a[::-1] * a[::-1, :1] * np.tri(6, 12, 2, "f")
    expected[:2, 10:] = 7
    assert_same(run(kernel, a)[1], expected)


def test_an_outer_variable_may_be_a_temporary_of_each_iteration(run):
    @T.prim_func
    def kernel(A: T.Tensor((19, 5), "int32"), Out: T.Tensor(19, "int32")):
        with T.Kernel(1):
            total = T.alloc_var("int32")
            for i in T.Parallel(19):
                total = 0
                for j in range(5):
                    total += A[i, j]
                Out[i] = total

    a = np.arange(95, dtype=np.int32).reshape(19, 5)
    assert run(kernel, a).tolist() == a.sum(1).tolist()


def test_a_long_expression_from_a_plain_helper(run):
    def repeated(x):
        for _ in range(1500):
            x = x + x - 1
        return x

    @T.prim_func
    def kernel(A: Integers, Out: Integers):
        with T.Kernel(1):
            Out[0:7] = A[1:8]
            Out[7] = repeated(A[1])

    assert run(kernel, np.arange(8, dtype=np.int32)).tolist() == [1, 2, 3, 4, 5, 6, 7, 1]


def test_a_run_time_assertion(target):
    with refused("assertion failed: A must be small", tw.KernelError):

        @T.prim_func
        def kernel(A: T.Tensor(19, "int32")):
            with T.Kernel(1):
                for i in T.Parallel(19):
                    if i != 4:
                        assert A[i] < 9, "A must be small"  # here

        compiled, a = tw.compile(kernel, target=target), np.zeros(19, np.int32)
        a[4] = 9
        assert compiled(a) == []
        a[18] = 9
        compiled(a)


def test_iterations_cannot_accumulate_into_one_element():
    with refused("every iteration over `j` updates the same element"):

        @T.prim_func
        def kernel(A: T.Tensor((8, 8), "int32"), Out: Integers):
            with T.Kernel(1):
                for i, j in T.Parallel(8, 8):
                    Out[i] += A[i, j]  # here


def test_iterations_cannot_accumulate_into_a_variable():
    with refused("`total` is updated inside T.Parallel"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                total = T.alloc_var("int32")
                for i in T.Parallel(8):
                    total += A[i]  # here
                A[0] = total


def test_misplaced_control_flow_is_refused():
    with refused("never end"):

        @T.prim_func
        def endless(A: Integers):
            with T.Kernel(1):
                while True:  # here
                    A[0] = 1

    with refused("`return` cannot leave"):

        @T.prim_func
        def early(A: Integers):
            with T.Kernel(1):
                if A[0] > 0:
                    return  # here

    with refused("`break` has no meaning"):

        @T.prim_func
        def unordered(A: Integers):
            with T.Kernel(1):
                for _ in T.Parallel(8):
                    break  # here

    with refused("outside T.Kernel"):

        @T.prim_func
        def on_host(A: Integers):
            A[0] = 1  # here

    with refused("Python list cannot take a run-time index"):

        @T.prim_func
        def table(A: Integers):
            with T.Kernel(1):
                for i in range(2):
                    A[i] = [4, 5][i]  # here

    with refused("no array arithmetic"):

        @T.prim_func
        def whole_array(A: Integers):
            with T.Kernel(1):
                A += 1  # here

    with refused("AssertionError: too small", AssertionError):

        @T.prim_func
        def checked(A: Integers):
            assert A.shape[0] > 8, "too small"  # here


def test_an_error_shows_the_line_and_the_way_out():
    with pytest.raises(tw.CompileError) as caught:

        @T.prim_func
        def matmul_relu():
            with T.Kernel(1):
                a_tile, b_tile = T.alloc_shared((128, 32), "float16"), T.alloc_shared((64, 128), "float16")
                acc = T.alloc_fragment((128, 128), "float32")
                T.gemm(a_tile, b_tile, acc)

    assert str(caught.value).splitlines() == [
        "T.gemm: the inner sizes differ: a_tile is 128×32, b_tile is 64×128",
        f'  File "{__file__}", line {caught.value.location.line}, in matmul_relu',
        "    T.gemm(a_tile, b_tile, acc)",
        "    ^^^^^^^^^^^^^^^^^^^^^^^^^^^",
        "Give both tiles the same K.",
    ]


@pytest.mark.parametrize("test", [lambda A, i: i in {1, 3}, lambda A, i: A[0:4] == 0, lambda A, i: bool(A[0:2])])
def test_what_python_would_silently_call_false_is_refused(test):
    with pytest.raises(tw.CompileError):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(8) as b:
                if test(A, b):
                    A[b] = 1


def interpreted(kernel, *args):
    return tw.compile(kernel, -1, target="interpret")(*args).tolist()


def test_a_name_bound_inside_a_test_is_the_functions_own():
    @T.prim_func
    def kernel(A: Integers, Out: T.Tensor(3, "int32")):
        with T.Kernel(1):
            size, at, total = 1, T.alloc_var("int32"), T.alloc_var("int32")
            if size > 0 and (size := size * 5) > 2:
                Out[0] = size
            while (item := A[at]) < 3:
                total += item
                at += 1
            Out[1], Out[2] = total, A[1] > 0 and (other := A[2]) > 1 and other < 3

    assert interpreted(kernel, np.arange(8, dtype=np.int32)) == [5, 3, 1]
    with refused("`y` was bound inside a run-time `and`"):

        @T.prim_func
        def conditional(A: Integers):
            with T.Kernel(1):
                y = 1
                A[0] = A[1] > 0 and (y := 2) > A[2]
                A[3] = y  # here


def test_a_value_is_read_before_a_lazy_operand_writes():
    @T.prim_func
    def kernel(A: Integers, Out: T.Tensor(2, "int64")):
        with T.Kernel(2, threads=1) as b:
            if b == 1:
                Out[0] = 0 < A[1] <= T.atomic_add(A[1], 5, return_prev=True)
                Out[1] = b * 2**30 * 4 if A[2] > 0 else (T.atomic_add(A[3], 1), b)[1]

    assert interpreted(kernel, np.arange(8, dtype=np.int32)) == [1, 2**32]


def test_a_jump_that_would_act_on_another_loop_is_refused():
    with refused("only its last axis"):

        @T.prim_func
        def in_grid(A: Integers):
            with T.Kernel(1):
                for _ in T.grid(2, 2):
                    T.loop_break()  # here

    with refused("`continue` has no meaning in T.thread_binding"):

        @T.prim_func
        def in_binding(A: Integers):
            with T.Kernel(1):
                for i in range(8):
                    for _ in T.thread_binding(4, "threadIdx.x"):
                        continue  # here
                    A[i] = 1


def test_a_statement_in_an_if_block_needs_a_side():
    with refused("belongs under T.Then"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1), T.If(A[0] > 0):
                A[1] = 1  # here


def test_int_and_float_lose_nothing_of_their_own_kind():
    @T.prim_func
    def kernel(wide: T.int64, unsigned: T.uint32, precise: T.float64, Out: T.Tensor(4, "float64")):
        with T.Kernel(1):
            Out[0], Out[1], Out[2], Out[3] = int(wide), int(unsigned), float(precise), int(-precise * 25)

    assert interpreted(kernel, 2**40 + 1, 2**31, 0.1) == [2**40 + 1, 2**31, 0.1, -2]


@pytest.mark.parametrize("kind", [ValueError, NotImplementedError])
def test_what_a_kernel_raises_is_caught_under_its_own_name(kind):
    with pytest.raises(kind, match="no such mode") as caught:

        @T.prim_func
        def kernel():
            raise kind("no such mode")

    assert isinstance(caught.value, tw.CompileError)
