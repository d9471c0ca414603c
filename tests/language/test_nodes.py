"""TVM's spellings of scalars, statements and buffers."""

import numpy as np
import pytest
from helpers import assert_same, formulas_of, noise, on_each_kind_of_target, refused

import tilewright as tw
import tilewright.language as T


@on_each_kind_of_target("interpret")
def test_operators_by_their_nodes_names(run):
    meanings = {
        lambda a, b: T.Add(T.Mul(a, T.IntImm("int32", 3)), T.Sub(a, b)): lambda a, b: 4 * a - b,
        lambda a, b: T.Div(a, b) * 100 + T.Mod(a, b): lambda a, b: np.trunc(a / b) * 100 + np.fmod(a, b),
        lambda a, b: T.Div(a, T.FloatImm("float32", 0.5)): lambda a, b: 2 * a,
        lambda a, b: T.FloorDiv(a, b) * 100 + T.FloorMod(a, b): lambda a, b: a // b * 100 + a % b,
        lambda a, b: T.Max(a, b) - T.Min(a, b): lambda a, b: abs(a - b),
        lambda a, b: T.LT(a, b) + 2 * T.LE(a, b) + 4 * T.NE(a, b): lambda a, b: (a < b) + 2 * (a <= b) + 4 * (a != b),
        lambda a, b: T.GT(a, b) + 2 * T.GE(a, b) + 4 * T.EQ(a, b): lambda a, b: (a > b) + 2 * (a >= b) + 4 * (a == b),
        lambda a, b: T.likely(T.tvm_thread_invariant(T.ignore_loop_partition(T.boolean(a)))): lambda a, b: a != 0,
        lambda a, b: T.align_up(a, 4) + T.clamp_symmetric(a, 2) + a.equal(b): lambda a, b: (
            np.ceil(a / 4) * 4 + a.clip(-2, 2) + (a == b)
        ),
    }
    a, b = (x.ravel() for x in np.meshgrid(np.arange(-7, 8, dtype="i"), np.array([-3, 2, 5], "i")))
    found = formulas_of(run, list(meanings), a, b, "int32")
    assert found.tolist() == [meaning(a, b).tolist() for meaning in meanings.values()]


@on_each_kind_of_target("interpret")
def test_statements_by_their_nodes_names(run):
    @T.meta_class
    class Log:
        def __init__(self, entries):
            self.entries, self.count = entries, T.alloc_var("int32")

        @T.inline
        def add(self, value: T.PrimExpr):
            T.buffer_store(self.entries, value, [self.count])
            self.count[0] += 1

    @T.prim_func
    def kernel(X: T.Tensor(8, "int32"), Out: T.Tensor(8, "int32")):
        with T.Kernel(threads=1):
            log, at = Log(Out), T.alloc_var("int32", -1)
            first, latest = T.bind(at * 2), T.meta_var(at * 2)
            with T.While(at < 7):
                at += 1
                if X[at] < 0:
                    T.continue_loop()
                if X[at] > 50:
                    T.break_loop()
                with T.Assert(X[at] != 0, "zero"):
                    log.add(T.BufferLoad(X, [at]))
            log.add(first)
            log.add(latest)
            assert isinstance(X[0], T.BufferLoad) and not T.has_let_value(at) and T.get_let_value(at) is None

    assert run(kernel, np.array([3, -1, 4, -2, 5, 99, 6, 7], "i")).tolist() == [3, 4, 5, -2, 10, 0, 0, 0]
    with pytest.raises(tw.KernelError, match="zero"):
        run(kernel, np.zeros(8, "i"))


def test_a_while_that_cannot_end_is_refused():
    with refused("reads no variable or memory"):

        @T.prim_func
        def kernel(n: T.int32):
            with T.Kernel(), T.While(n > 0):  # here
                pass


def test_buffers_by_their_older_declarations():
    assert T.Var("n", "int32") is T.SizeVar("n", "int32") is T.var("int32", "n") is T.dynamic("n")

    @T.prim_func
    def kernel(x: T.handle, y: T.ptr("float32"), z: T.handle("float32"), Out: T.buffer((4,), "float32")):
        X, Y, Z = T.match_buffer(x, 4), T.Tensor.from_ptr(y, 4), T.make_tensor_from_addr(z, 2, strides=(2,))
        with T.Kernel(threads=4):
            t = T.get_thread_binding()
            tile, own = T.alloc_buffer((2, 2), scope="shared"), T.alloc_fragment(1, "float32", scope="local")
            flat, other = T.decl_buffer(4, data=tile.data), T.sblock_alloc_buffer(1, scope="local")
            own[0], other[0], flat[t] = X[t], Y[t], t
            Out[t] = own[0] + other[0] * Z[t // 2] + T.buffer_decl(4, data=tile.data)[3 - t]

    x, y, z = noise((3, 4)).round()
    assert_same(tw.compile(kernel, -1)(x, y, z), x + y * z[[0, 0, 2, 2]] + np.arange(4, dtype="f")[::-1])
