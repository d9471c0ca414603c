"""Programs that are made with no source text."""

import numpy as np
import pytest
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T

BODY = """
def body(X, limit, Y):
    with T.Kernel(3) as row:
        total = T.alloc_var("float32", 0)
        with T.serial(5) as k, T.If(X[row, k] < limit):
            with T.Then():
                total += X[row, k]
            with T.Else():
                total.store(total * 2)
        with T.Parallel(2) as i:
            Y[row, i] = total + i
"""


def test_loops_branches_and_variables(run):
    exec(BODY, names := {"T": T})
    program = tw.build("sums", {"X": T.Tensor((3, 5)), "limit": T.float32, "Y": T.Tensor((3, 2))}, names["body"])
    x, totals = whole((3, 5)), np.zeros(3, np.float32)
    for column in x.T:
        totals = np.where(column < 1, totals + column, totals * 2)
    assert_same(run(program, x, 1.0), totals[:, None] + np.float32([0, 1]))


def test_an_index_cannot_outlive_its_loop():
    def body(X):
        with T.Kernel(1):
            with T.serial(3) as i:
                X[i] = 0
            X[i] = 1

    with pytest.raises(tw.CompileError):
        tw.build("late", {"X": T.Tensor((3,))}, body)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("a b", {}, "identifier"),
        ("f", {1: T.int32}, "identifier"),
        ("f", [T.int32], "a dict"),
        ("f", {"x": 3}, "a type"),
    ],
)
def test_bad_arguments(name, parameters, message):
    with pytest.raises(tw.CompileError, match=message):
        tw.build(name, parameters, print)


def test_a_name_that_no_assembler_takes(run):
    def fill(Y: T.Tensor((4,), T.int32)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = i

    fill.__name__ = "1st layer"
    assert run(T.prim_func(fill)).tolist() == [0, 1, 2, 3]
