"""Python's state cannot change in a body that is traced once and runs any number of times, whatever changes it."""

import contextlib
import functools
import itertools
import logging
import queue
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import refused

import tilewright as tw
import tilewright.language as T

Integers = T.Tensor(8, "int32")
taken = 0


class Counter:
    made = 0

    def __init__(self):
        self.count = 0

    def step(self):
        self.count += 1
        return self.count

    @property
    def fresh(self):
        return self.step()

    def __next__(self):
        return self.step()

    @classmethod
    def make(cls):
        cls.made += 1
        return cls.made


def take():
    global taken
    taken += 1
    return taken


def closure():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def generated():
    for _ in itertools.repeat(None):
        yield from range(100)


def bump(held):
    held[0] += 1
    return int(held[0])


def mark(state):
    state.is_marked = True
    return 1


def started(iterator):
    next(iterator)
    return iterator


def filled_queue():
    made = queue.Queue()
    made.queue.extend(range(9))
    return made


CHANGES = {
    "global": (object, lambda _: take()),
    "closure": (closure, lambda step: step()),
    "method": (Counter, lambda counter: counter.step()),
    "bound method": (lambda: Counter().step, lambda step: step()),
    "property": (Counter, lambda counter: counter.fresh),
    "class": (object, lambda _: Counter.make()),
    "list": (lambda: [0], bump),
    "dict": (lambda: {0: 0}, bump),
    "array": (lambda: np.zeros(1), bump),
    "tensor": (lambda: torch.zeros(1), bump),
    "default": (lambda: lambda held=[0]: bump(held), lambda step: step()),
    "store alone": (lambda: SimpleNamespace(is_marked=False), mark),
    "growing dict": (dict, lambda seen: seen.setdefault(len(seen), len(seen))),
    "list.pop": (lambda: list(range(9)).pop, lambda pop: pop()),
    "queue": (filled_queue, lambda items: items.get()),
    "next of an object": (Counter, next),
    "next of a list": (lambda: iter([0] * 9), next),
    "next of a count": (itertools.count, next),
    "next of a cycle": (lambda: itertools.islice(itertools.cycle([1, 2]), 99), next),
    "next of a map": (lambda: map(sum, zip(range(9))), next),
    "next of a generator": (generated, next),
    "next of an expression": (lambda: (n for n in range(9)), next),
    "__next__": (lambda: iter(range(9)).__next__, lambda step: step()),
    "next of a product": (lambda: started(itertools.product(range(3), range(3))), lambda pairs: sum(next(pairs))),
    "PyTorch's random": (object, lambda _: int(torch.randint(9, ()))),
    "random": (object, lambda _: random.randint(0, 9)),
    "NumPy's random": (np.random.default_rng, lambda generator: int(generator.integers(9))),
}


@pytest.mark.parametrize("around", ["loop", "parallel", "while", "if", "else", "conditional", "T.If"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_whatever_makes_it(change, around):
    make, step = CHANGES[change]
    with pytest.raises(tw.CompileError, match="is updated inside a run-time loop or `if`"):

        @T.prim_func
        def kernel(A: Integers):
            state = make()
            with T.Kernel(1):
                if around in ("loop", "parallel"):
                    for i in (T.serial if around == "loop" else T.Parallel)(8):
                        A[i] = step(state)
                elif around == "while":
                    while A[0] < 5:
                        A[0] += step(state)
                elif around == "conditional":
                    A[1] = step(state) if A[0] > 0 else 0
                elif around == "T.If":
                    with T.If(A[0] > 0), T.Then():
                        A[1] = step(state)
                elif A[0] > 0:
                    A[1] = step(state) if around == "if" else 0
                else:
                    A[1] = step(state) if around == "else" else 0


def test_an_object_that_a_cache_first_makes_in_the_loop_is_older_than_its_next_iteration():
    counter = functools.cache(Counter)
    with pytest.raises(tw.CompileError, match="is updated inside a run-time loop"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                for i in range(8):
                    A[i] = counter().step()


def test_the_error_names_the_state_and_the_line():
    counter = Counter()
    with refused("`self.count`: a Python Counter is updated"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                for i in range(8):
                    A[i] = 0
                    A[i] += counter.step()  # here
                    A[i] *= 2


def test_a_nested_function_cannot_rebind_a_name_of_the_kernel():
    with refused("`count`, which belongs to an outer scope"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                count = 0
                for i in range(8):

                    def step():
                        nonlocal count
                        count += 1

                    step()  # here
                    A[i] = count


def test_a_name_cannot_carry_through_a_nested_function():
    with refused("`total` is read and then rebound"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                total = 0

                def more():
                    return total + 1

                for i in range(8):
                    total = more()  # here
                    A[i] = total


def test_a_change_that_a_jump_would_leave_behind_is_refused():
    with pytest.raises(tw.CompileError, match="list is updated"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                stack = []
                for i in range(8):
                    stack.append(0)
                    if A[i] > 0:
                        continue
                    A[i] = len(stack)
                    stack.pop()


def test_state_may_change_where_the_result_is_pythons_own():
    depth, outside, log = [], itertools.count(), logging.getLogger("kernels")

    @contextlib.contextmanager
    def nested():
        depth.append(None)
        yield len(depth)
        depth.pop()

    @T.prim_func
    def kernel(A: T.Tensor((2, 4), "int32")):
        with T.Kernel(1):
            for _ in (0, 1):
                first = next(outside)
                for row in range(2):
                    counter, numbers = Counter(), iter([5, 6])
                    log.debug("row %s", row)
                    with nested() as level:
                        A[row, 0], A[row, 1] = counter.step() + counter.step(), level + first
                    A[row, 2], A[row, 3] = next(numbers), next(numbers) + row

    assert tw.compile(kernel, -1, target="interpret")().tolist() == [[3, 2, 5, 6], [3, 2, 5, 7]]


class Lazy:
    def __init__(self):
        self.table, self._width, self.warned, self.is_ready = {}, None, set(), False

    def prepare(self):
        if not self.is_ready:
            self.is_ready, self.offset = True, 0
        self.warned.add("slow")
        return self.offset

    def square(self, n):
        if n not in self.table:
            self.table[n] = n * n
        return self.table[n]

    def width(self):
        if self._width is None:
            self._width = 100
        return self._width

    @functools.cached_property
    def height(self):
        return 1000

    @staticmethod
    @functools.cache
    def cube(n):
        return n**3


def test_a_memo_may_be_filled():
    lazy = Lazy()

    @T.prim_func
    def kernel(A: T.Tensor(2, "int32")):
        with T.Kernel(1):
            for i in range(2):
                A[i] = lazy.square(3) + lazy.width() + lazy.height + lazy.cube(2) + lazy.prepare() + i

    assert tw.compile(kernel, -1, target="interpret")().tolist() == [1117, 1118]


@pytest.mark.parametrize("shows", ["in the next iteration", "after the branch"])
def test_a_filled_gap_that_shows_is_no_memo(shows):
    seen = {}

    def is_first():
        was_new = "it" not in seen
        seen["it"] = True
        return was_new

    with pytest.raises(tw.CompileError, match="dict is updated"):

        @T.prim_func
        def kernel(A: Integers):
            with T.Kernel(1):
                if shows == "after the branch":
                    if A[0] > 0:
                        is_first()
                    A[1] = len(seen)
                else:
                    for i in range(8):
                        A[i] = is_first()
