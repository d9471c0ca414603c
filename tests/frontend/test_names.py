"""What names, and the Python containers that they hold, mean inside a kernel."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import on_each_kind_of_target, refused

import tilewright as tw
import tilewright.language as T

Integers = T.Tensor(8, "int32")


def test_a_binding_is_a_snapshot_and_a_variable_is_not(run):
    @T.prim_func
    def kernel(A: Integers, Out: Integers):
        with T.Kernel(1):
            before, pair = A[0], [A[1] + 1, A[2]]
            A[0] = A[1] = 50
            v = T.alloc_var("int32", 3)
            w = v
            v += 4.9
            A[2], A[3] = A[3], A[2]
            v, before = before, v
            x: T.float32 = A[0]
            x = x // 7
            for position, value in enumerate([before, *pair, v, w, A[2], A[3], x]):
                Out[position] = value

    assert run(kernel, np.arange(10, 18, dtype=np.int32)).tolist() == [7, 12, 12, 10, 3, 13, 12, 7]


def test_a_python_number_cannot_accumulate():
    with refused("`total` is read and then rebound in a run-time loop"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                total = 0
                for i in range(8):
                    total += A[i]  # here


def test_a_python_list_cannot_accumulate():
    with refused("list is updated inside a run-time loop"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                totals = [0]
                for _ in range(8):
                    totals[0] += 1  # here


@pytest.mark.parametrize("run_time", [True, False])
def test_a_name_bound_in_both_branches_ends_with_them(run_time):
    with refused("`x` was bound inside a run-time `if`"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                if A[0] > 0:
                    x = A[1] if run_time else 1
                else:
                    x = A[2] if run_time else 2
                A[3] = x  # here


def test_a_value_cannot_escape_through_a_list():
    with refused("is used where it has no value"):

        @T.prim_func
        def kernel(A: Integers):
            escaped = []
            with T.Kernel(8) as block:
                escaped.append(block)
            with T.Kernel(1):
                A[0] = escaped[0]  # here


def test_a_value_is_read_when_python_reads_it_wherever_it_is_kept(run):
    def swap(X):
        first = X[0]
        X[0] = X[1]
        X[1] = first

    @T.macro
    def bump(v: T.Ref):
        v += 1
        return v

    class Counter:
        def __init__(self):
            self.__count = T.alloc_var("int32")

        @T.macro
        def read(self):
            return self.__count

        def add(self):
            self.__count += 1

    @T.prim_func
    def kernel(A: Integers, Out: Integers):
        with T.Kernel(1):
            kept, variables, counter = [], [T.alloc_var("int32", j) for j in (1, 2)], Counter()
            kept.append(A[0])
            swap(A)
            variables[0] = variables[1]
            variables[1] = 9
            y = A[2]
            if y > 100:
                y = y * 2
                counter.add()
                Out[0] = y
            else:
                Out[0] = y
            Out[1], Out[2], Out[3], Out[4], Out[5] = kept[0], A[0], A[1], variables[0], counter.read()
            v = variables[1]
            w = T.alloc_var("int32", v)
            Out[6] = w + bump(w)
            Out[7] = 2 ** variables[0]

    assert run(kernel, np.arange(10, 18, dtype=np.int32)).tolist() == [12, 10, 11, 10, 2, 0, 19, 4]


def test_a_variable_taken_from_any_container_is_read_and_not_renamed():
    @T.prim_func
    def kernel(Out: T.Tensor(4, "int32")):
        with T.Kernel(1):
            named, nested = {"a": T.alloc_var("int32", 1)}, [[T.alloc_var("int32", 2)]]
            holder, v = SimpleNamespace(count=T.alloc_var("int32", 3)), T.alloc_var("int32")
            first = named["a"]
            second, third = nested[0][0], holder.count
            for _ in range(1):
                v = named["a"]
            named["a"] = nested[0][0] = holder.count[0] = 9
            Out[0], Out[1], Out[2], Out[3] = first, second, third, v

    assert tw.compile(kernel, -1, target="interpret")().tolist() == [1, 2, 3, 1]


def test_a_rebinding_cannot_carry_from_one_side_of_an_if_to_the_other():
    with refused("`x` is read and then rebound"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                x = 0
                for i in range(8):
                    if A[i] > 0:
                        x = 5
                    else:
                        A[i] = x  # here


def test_a_python_list_cannot_accumulate_under_another_name():
    @T.macro
    def count(totals):
        totals[0] += 1

    with pytest.raises(tw.CompileError, match="list is updated inside a run-time loop"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                totals = [0]
                for _ in range(8):
                    count(totals)


steps_taken = 0


def test_a_global_number_cannot_count_the_turns_of_a_run_time_loop():
    with refused("`steps_taken` is read and then rebound"):

        @T.prim_func
        def kernel(Y: T.Tensor(4)):
            global steps_taken
            with T.Kernel(1):
                for i in range(4):
                    steps_taken += 1  # here
                    Y[i] = steps_taken


def test_a_method_cannot_change_an_older_collection():
    with refused("list is updated inside a run-time loop or `if`"):

        @T.prim_func
        def counting(A: Integers):
            with T.Kernel(1):
                seen = []
                if A[0] > 0:
                    seen.append(1)  # here
                A[1] = len(seen)

    with refused("deque is updated inside a run-time loop"):

        @T.prim_func
        def rotating(A: Integers):
            with T.Kernel(1):
                state = SimpleNamespace(slots=deque([0, 1]))
                for i in range(8):
                    state.slots.rotate()  # here
                    A[i] = state.slots[0]

    with refused("set is updated inside a run-time loop"):

        @T.prim_func
        def growing(A: Integers):
            with T.Kernel(1):
                seen = set()
                for i in T.Parallel(8):
                    seen |= {len(seen)}  # here
                    A[i] = len(seen)


@pytest.mark.parametrize("around", ["loop", "branch"])
def test_a_macro_cannot_count_its_calls_in_an_older_name(around):
    with refused("`calls` is read and then rebound" if around == "loop" else "`calls`, which belongs to an outer"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                calls = 0

                @T.macro
                def count():
                    nonlocal calls
                    calls += 1  # here

                if around == "loop":
                    for _ in range(4):
                        count()
                elif A[0] > 0:
                    count()
                A[1] = calls


def test_python_state_that_starts_anew_in_each_iteration_may_change():
    @T.prim_func
    def kernel(A: T.Tensor((2, 4), "int32")):
        with T.Kernel(1):
            total = T.alloc_var("int32", 0)
            for row in range(2):
                column, values = 0, [5, 6]
                values += [7]

                @T.macro
                def emit():
                    nonlocal column, total
                    A[row, column] = values.pop() + row  # noqa: B023
                    column += 1
                    total += 1

                for _ in (0, 1, 2):
                    emit()
                A[row, column] = total

    assert tw.compile(kernel, -1)().tolist() == [[7, 6, 5, 3], [8, 7, 6, 6]]


@on_each_kind_of_target("interpret")
def test_a_name_may_be_reused_where_no_later_iteration_could_read_it(run):
    @T.prim_func
    def kernel(gain: Integers, Out: T.Tensor((5, 8), "int32")):
        with T.Kernel(2) as b:
            early = tail = fixed = scale = gain[7]
            place = b * 4
            for r in T.serial(4):
                at = place + r
                place = b * 4
                if r < 2 and b < 5:
                    Out[0, at] = early
                elif r >= 2:
                    early = gain[r] * 2
                    Out[0, at] = early
                if r == 3:
                    tail = gain[r]
                    Out[1, at] = tail
                else:
                    Out[1, at] = tail
                if b % 2 == 0:
                    fixed = -r
                    Out[2, at] = fixed
                else:
                    Out[2, at] = fixed
                mine = gain[r] + scale
                for i in T.Parallel(1):
                    scale = scale + i + 1
                    Out[3, at] = scale
                for _ in T.serial(1):
                    gain = mine
                    Out[4, at] = gain

    assert run(kernel, np.arange(8, dtype=np.int32)).tolist() == [
        [7, 7, 4, 6] * 2,
        [7, 7, 7, 3] * 2,
        [0, -1, -2, -3, 7, 7, 7, 7],
        [8] * 8,
        [7, 8, 9, 10] * 2,
    ]


@pytest.mark.parametrize(
    "rebinds",
    [lambda A, i, j: A[i] > 0, lambda A, i, j: i == 0, lambda A, i, j: i % 2 == 1, lambda A, i, j: j >= 2],
    ids=["data", "first", "alternate", "inner"],
)
def test_a_value_that_one_side_could_leave_for_the_other_is_refused(rebinds):
    with refused("`x` is read and then rebound"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                x = A[0]
                for i in range(8):
                    for j in range(4):
                        if not rebinds(A, i, j):
                            A[i] = x
                        else:
                            x = A[i]  # here
                            A[j] = x


@pytest.mark.parametrize("loop", [T.serial, T.Parallel])
def test_a_value_cannot_carry_out_of_an_inner_loop(loop):
    with refused("`last` is read and then rebound"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                last = A[0]
                for i in range(8):
                    A[i] = last
                    for j in loop(4):
                        last = A[j]  # here


def test_a_harmless_reuse_does_not_hide_a_later_one_that_carries():
    with refused("`x` is read and then rebound"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                x = A[0]
                for i in range(8):
                    A[i] = x
                    for j in T.Parallel(4):
                        x = j
                        A[j] = x
                    x = A[1]  # here


@on_each_kind_of_target("interpret")
def test_a_python_value_outlives_a_branch_where_it_is_the_same_on_every_path(run):
    @T.prim_func
    def kernel(A: Integers, Out: Integers):
        with T.Kernel(1):
            if A[0] > 0:
                half, step = 4, 2
                Out[0] = half
            else:
                step = 2
                Out[0] = -half
            Out[1] = half + step

    assert run(kernel, np.zeros(8, np.int32))[:2].tolist() == [-4, 6]
