"""`tvm.tirx`, and helpers that are built on it. test_command.py runs this file under `tilewright run -m pytest`."""

import importlib

import numpy as np
import pytest
import tilelang
import tilelang.language as T
from tilelang import quantize
from tilelang.utils import language as buffers
from tvm import tirx

A = np.array([-7, -4, -1, 0, 1, 4, 7, 100], np.int32)
B = np.array([2, -3, -1, 5, 1, 3, -2, 7], np.int32)


def applied(formula, a=A, b=B, dtype="int32"):
    n, kind = len(a), a.dtype.name

    @T.prim_func
    def main(X: T.Tensor(n, kind), Y: T.Tensor(n, "int32"), Z: T.Tensor(n, dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                Z[i] = formula(X[i], Y[i])

    return tilelang.compile(main, -1, target="interpret")(a, b)


@pytest.mark.parametrize("path", ["tvm.tir", "tvm.tirx", "tilelang.tvm.tirx", "tvm.tir.expr"])
def test_each_spelling_of_the_module(path):
    tir = importlib.import_module(path)

    def magnitude(x: tir.PrimExpr, _) -> tir.PrimExpr:
        return tir.reinterpret("float32", tir.reinterpret("int32", x) & tir.const(0x7FFFFFFF, "int32"))

    assert (applied(magnitude, x := A.astype(np.float32) / 3, dtype="float32") == abs(x)).all()


FORMULAS = {
    "arithmetic": (lambda a, b: tirx.Sub(tirx.Mul(a, b), tirx.Add(a, tirx.IntImm("int32", 3))), A * B - A - 3),
    "Div": (tirx.Div, np.trunc(A / B)),
    "Mod": (tirx.Mod, np.fmod(A, B)),
    "FloorDiv": (lambda a, b: tirx.FloorDiv(a, b) * 10 + tirx.indexmod(a, b), A // B * 10 + A % B),
    "div of floats": (lambda a, b: tirx.div(tirx.Cast("float32", a), tirx.FloatImm("float32", 0.5)), A * 2),
    "Min": (lambda a, b: tirx.Min(a, b) + 10 * tirx.max(a, b, 2), np.minimum(A, B) + 10 * np.maximum(A, B).clip(2)),
    "Select": (lambda a, b: tirx.Select(tirx.GT(a, b), a, tirx.const(9)), np.where(A > B, A, 9)),
    "all": (lambda a, b: tirx.all(tirx.GE(a, b), tirx.NE(a, 1), b > 0), (A >= B) & (A != 1) & (B > 0)),
    "any": (lambda a, b: tirx.any(tirx.LT(a, b), tirx.EQ(a, 7)), (A < B) | (A == 7)),
    "twins": (lambda a, b: tirx.shift_left(tirx.abs(a), 1) + tirx.floordiv(a, b), abs(A) * 2 + A // B),
}


@pytest.mark.parametrize(("formula", "expected"), FORMULAS.values(), ids=FORMULAS)
def test_formulas(formula, expected):
    assert applied(formula).tolist() == expected.tolist()


@pytest.mark.parametrize("storage", ["uint8", "int8", "int32"])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_packed_fields(storage, bits):
    width = np.dtype(storage).itemsize * 8
    words = np.random.default_rng(0).integers(1 << width, size=256).astype(storage)
    positions = np.arange(256, dtype=np.int32) % (width // bits)
    fields, half = (words.astype(np.int64) >> positions * bits) % (1 << bits), 1 << (bits - 1)
    for factory, expected in [
        (quantize._tir_packed_to_unsigned_convert, fields),
        (quantize._tir_packed_to_signed_convert, fields - half),
        (quantize._tir_packed_int_to_int_convert, np.where(fields < half, fields, fields - 2 * half)),
    ]:
        unpack = factory(storage.rstrip("0123456789"), width)
        found = applied(lambda word, at, f=unpack: f(bits, word, at, "float16"), words, positions, "float16")
        assert found.tolist() == expected.tolist()


def test_what_a_macro_asks_of_its_operands():
    n, kinds = tirx.Var("n", "int32"), ("PrimExpr", "Var", "IntImm", "FloatImm", "Buffer", "BufferLoad", "BufferRegion")

    def kinds_of(thing):
        return [kind for kind in kinds if isinstance(thing, getattr(tirx, kind))]

    @T.prim_func
    def main(X: T.Tensor((n, 8))):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 8), "float16")
            assert [kinds_of(thing) for thing in (X, X[0, 0], X[0, :], n, n + 1, 1)] == [
                ["Buffer"], ["PrimExpr", "BufferLoad"], ["BufferRegion"], ["PrimExpr", "Var"], ["PrimExpr"], []
            ]  # fmt: skip
            assert [kinds_of(tirx.const(x)) for x in (1, 1.5)] == [["PrimExpr", "IntImm"], ["PrimExpr", "FloatImm"]]
            assert tirx.BufferRegion(tile, tile[1, 2:6].region).shape == (1, 4)
            assert buffers.retrieve_offset(tirx.BufferLoad(tile, [1, 2]))[1].value == 2
            assert buffers.is_global(X) and buffers.is_shared(tile[0, :]) and not buffers.is_fragment(tile)
            assert (buffers.retrieve_shape(tile[1, 2:6]), buffers.retrieve_offset(tile[1, 2:6])) == ([1, 4], [1, 2])
            assert buffers.is_full_region(X[:, :]) and not buffers.is_full_region(tile[:, 1:])
            assert buffers.prim_expr_equal(buffers.get_buffer_elems(X), 8 * n) and not buffers.prim_expr_equal(n, 8)

    assert main.buffer_map[main.params[0]].shape[0].name == "n" and tirx.IntImm("int64", 3).value == 3


def test_kernels_call_what_is_assigned_to_a_name_of_the_language(monkeypatch):
    @tilelang.jit(out_idx=-1, target="interpret")
    def product(n):
        @T.prim_func
        def main(X: T.Tensor((n, n)), Y: T.Tensor((n, n))):
            with T.Kernel(1):
                x, y = T.alloc_shared((n, n), "float32"), T.alloc_fragment((n, n), "float32")
                T.copy(X, x)
                T.gemm_v1(x, x, y, clear_accum=True)
                T.copy(y, Y)

        return main

    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    assert (product(4)(x) == x @ x).all()
    monkeypatch.setattr(tilelang.language, "gemm_v1", lambda *args, **kw: T.gemm(*args, transpose_B=True, **kw))
    assert (product(2)(x := x[:2, :2].copy()) == x @ x.T).all()
