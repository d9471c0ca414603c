"""Macros, factories and eager functions, with postponed annotations throughout."""

from __future__ import annotations

import numpy as np
import pytest
from helpers import assert_same, noise, refused
from programs import add

import tilewright as tw
import tilewright.language as T


@T.macro
def bump(place: T.Ref, amount, *, times=1):
    for _ in range(times):
        place += amount
    return place, amount


def test_macros_take_scalars_by_value_unless_they_are_references(run):
    size = 4

    @T.macro()
    def launch(A: T.SharedBuffer((size,), "int32"), Out):
        with T.Kernel(1):
            v = T.alloc_var("int32", 1)
            after, amount = bump(v, v, times=3)
            bump(A[1], A[1], times=2)
            Out[0], Out[1], Out[2], Out[3] = v, after, amount, A[1]

    @T.prim_func
    def kernel(A: T.Tensor[(size,), T.int32], Out: T.Buffer([size], "int32")):
        launch(A, Out)

    assert run(kernel, np.full(4, 5, np.int32)).tolist() == [4, 4, 1, 15]


def test_an_error_in_a_macro_names_its_call_too():
    with pytest.raises(tw.CompileError, match="expected a scalar") as caught:

        @T.prim_func
        def kernel(A: T.Tensor(4)):
            with T.Kernel(1):
                bump(A[0], T.exp(A[0]), times=2)
                bump(A[0], 1, times=T.exp(A))

    assert caught.value.location.function == "kernel"
    with pytest.raises(tw.CompileError) as caught:

        @T.prim_func
        def outer(A: T.Tensor(4)):
            with T.Kernel(1):
                bump(A[0], A)

    assert (caught.value.location.function, caught.value.location.caller.function) == ("bump", "outer")


def test_a_macro_cannot_be_called_lazily():
    with refused("lazy part"):

        @T.prim_func
        def kernel(A: T.Tensor(4)):
            with T.Kernel(1):
                A[0] = bump(A[1], 1)[0] if A[2] > 0 else 0  # here


def test_a_factory_is_cached_on_its_values(target):
    @tw.jit(out_idx=[0, -1], target=target)
    def scaled(shape, options, factor=2):
        @T.prim_func
        def kernel(First: T.Tensor(shape), A: T.Tensor(shape), offset: T.float16, Last: T.Tensor(shape)):
            with T.Kernel(shape[0]) as b:
                First[b], Last[b] = A[b] * factor, A[b] + offset + options["extra"]

        return kernel

    kernel, a = scaled([3], {"extra": 1}), noise(3)
    assert kernel is scaled([3], options={"extra": 1}, factor=2)
    assert kernel is not scaled([3], {"extra": 1}, 2.0)
    assert kernel.out_idx == [0, 3]
    first, last = kernel(a, 0.1)
    assert_same(first, a * 2)
    assert_same(last, a + np.float16(0.1) + 1)


def make_eager(target):
    @tw.jit(target=target)
    def sums(X, scale: T.float32, bias=None, dtype: T.dtype = T.float32, block: int = 4):
        rows, columns = T.const("rows, columns")
        tile_rows = min(block, 1 << (rows - 1).bit_length())
        shape = (rows, columns)
        X: T.Tensor(shape, dtype)
        bias: T.Tensor[[columns], dtype]
        Totals, Scaled = T.empty(rows, dtype=dtype), T.empty(shape, dtype)
        with T.Kernel(T.ceildiv(rows, tile_rows)) as b:
            tile, totals = T.alloc_fragment((tile_rows, columns), dtype), T.alloc_fragment(tile_rows, dtype)
            T.copy(X[b * tile_rows, 0], tile)
            T.reduce_max(tile, totals)
            T.copy(totals, Totals[b * tile_rows])
            for i, j in T.Parallel(tile_rows, columns):
                Scaled[b * tile_rows + i, j] = tile[i, j] * scale
        return Scaled, Totals

    return sums


def test_an_eager_function_runs_and_recompiles_for_new_sizes(target):
    sums = make_eager(target)
    for x in (noise((5, 7)), noise((2, 3), "float16")):
        scaled, totals = sums(x, scale=2, dtype=x.dtype)
        assert_same(scaled, x * 2)
        assert_same(totals, x.max(1))
    kernel = sums.compile(rows=5, columns=7, dtype=np.dtype("float32"))
    assert kernel is sums.compile(noise((5, 7)), dtype=np.dtype("float32"))
    assert_same(kernel(noise((5, 7)), 3, None)[0], noise((5, 7)) * 3)
    assert "float32[5, 7]" in sums.get_tir(rows=5, columns=7).script()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(noise((2, 3), "float16"), 1), "`X`: expected dtype float32, got float16"),
        (lambda f: f(noise(3), 1), "`X`: expected rank 2"),
        (lambda f: f([1.0], 1), "`X`: expected a NumPy array"),
        (lambda f: f(noise((2, 3))), "missing a required argument: 'scale'"),
        (lambda f: f(noise((2, 3)), 1, noise(4)), r"`bias`: expected shape \(3,\)"),
        (lambda f: f.compile(rows=2), "`columns` is not known"),
        (lambda f: f.compile(rows=2, columns=3, depth=4), "`depth` is neither"),
        (lambda f: f(noise((2, 3)), 1, block=noise(2)), "cannot be cached"),
    ],
)
def test_bad_eager_calls(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call(make_eager("cpu"))


def test_dynamic_sizes_are_solved_and_size_the_outputs(target):
    n = T.dynamic("n")

    @tw.jit(target=target)
    def differences(offsets: T.Tensor((2 * n + 1,), "int32")):
        out = T.empty((n,), "int32")
        with T.Kernel(n) as b:
            out[b] = offsets[2 * b + 2] - offsets[2 * b] + offsets[-1] + out.shape[0]
        return out

    assert differences(np.array([0, 1, 4, 9, 16], np.int32)).tolist() == [22, 30]
    assert differences(np.zeros(1, np.int32)).shape == (0,)
    with pytest.raises(tw.ArgumentError, match=r"`offsets`: expected size n \* 2 \+ 1 on axis 0.*got 4"):
        differences(np.zeros(4, np.int32))


def test_a_size_that_no_argument_shows_is_given_by_name():
    @tw.jit
    def stutter(X):
        n = T.const("n")
        X: T.Tensor(n // 2)
        Y = T.empty(n)
        with T.Kernel(threads=32):
            for i in T.Parallel(n):
                Y[i] = X[i // 2]
        return Y

    x = noise(4)
    assert stutter.compile(n=8)(x).tolist() == x.repeat(2).tolist()
    for n in (8, 9, 8):
        assert stutter(x, n=n).tolist() == [*x.repeat(2), 0][:n]
    with pytest.raises(tw.ArgumentError, match="`n` is not an entry of any parameter's shape"):
        stutter(x)


def test_bad_declarations_are_refused():
    @tw.jit
    def forgetful(X: T.Tensor(4)):
        T.empty(4)

    @tw.jit(out_idx=0)
    def both(X: T.Tensor(4)):
        return T.empty(4)

    for function, message in ((forgetful, "returns each"), (both, "cannot be combined")):
        with pytest.raises(tw.CompileError, match=message):
            function(noise(4))

    @T.prim_func
    def unsized(X: T.Tensor(T.dynamic("n")), scale: T.float32):
        pass

    for out_idx, message in ((0, "`n` cannot be found"), (1, "is a scalar"), (2, "not a position")):
        with pytest.raises(tw.CompileError, match=message):
            tw.compile(unsized, out_idx)


def test_a_function_without_source_says_what_to_do():
    with pytest.raises(tw.CompileError, match="Define it in a file"):
        exec("@T.prim_func\ndef kernel(): pass", {"T": T})


OFFSET = 1


def test_rebinding_a_global_a_closure_value_or_a_helper_compiles_again(monkeypatch):
    def helper(x):
        return x * factor + OFFSET

    @tw.jit
    def apply(X: T.Tensor(1)):
        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = helper(X[0])
        return Y

    x, factor = np.ones(1, "f"), 10
    assert apply(x) == 11 and apply.compile(x) is apply.compile(x)
    monkeypatch.setitem(globals(), "OFFSET", 2)
    assert apply(x) == 12
    factor = 20
    assert apply(x) == 22
    helper = T.exp2  # noqa: F811
    assert apply(x) == 2


def test_a_size_is_a_plain_integer_even_between_declarations():
    @tw.jit
    def unpack(Codes, Scales):
        n = T.const("n")
        Codes: T.Tensor((n,), T.int4)
        Scales: T.Tensor(((n - 1).bit_length(),))
        Out = T.empty(n)
        with T.Kernel(n) as b:
            Out[b] = Codes[b] * Scales[1]
        return Out

    assert unpack(np.array([0x21, 0x7F], np.int8), np.array([0, 2], "f")).tolist() == [2, 4, -2, 14]


def test_a_factory_may_get_its_program_from_a_helper():
    @tw.jit(out_idx=-1)
    def factory(n, unused: T.float32 = 1.0):
        return add(len(np.empty(n)))

    assert factory(3)(noise(3), noise(3)).tolist() == (2 * noise(3)).tolist()


RESULT = "float32"


def test_rebinding_a_global_that_only_an_annotation_names_compiles_again(monkeypatch):
    @tw.jit(out_idx=0, target="interpret")
    def factory():
        @T.prim_func
        def kernel(Y: T.Tensor(1, RESULT)):
            with T.Kernel(1):
                Y[0] = 1

        return kernel

    @tw.jit(target="interpret")
    def eager(factor):
        factor: T.dtype(RESULT)
        Y = T.empty(1)
        with T.Kernel(1):
            Y[0] = factor
        return Y

    assert (factory()().dtype, eager(2049)[0]) == ("float32", 2049)
    monkeypatch.setitem(globals(), "RESULT", "float16")
    assert (factory()().dtype, eager(2049)[0]) == ("float16", 2048)


def test_a_declaration_cannot_come_from_its_own_argument():
    with refused("A declaration is not inferred"):

        @tw.jit
        def kernel(X):
            X: T.Tensor(4, X.dtype)  # here

        kernel(noise(4))
