"""The idioms of quantised code."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, slow

import tilewright as tw
import tilewright.language as T
from tilewright.ir.dtypes import INT8, INT32, UINT8
from tilewright.targets.cpu import dots
from tilewright.targets.cpu.isa import best_instruction_set, instruction_sets

BYTES = np.random.default_rng(0).permuted(
    np.tile(np.r_[0:256:2, [0, 127, 128, 255] * 32].astype(np.uint8), (2, 1)), axis=1
)
BYTES[:, :16] = np.repeat([[128, 255, 127, 255], [128, 255, 127, 128]], 4, axis=1)  # The largest sums.


@pytest.mark.parametrize(("bits", "dtype"), [(4, "uint8"), slow(2, "int8"), slow(1, "uint8")])
def test_fields_of_bytes_are_decoded(native, bits, dtype):
    @T.prim_func
    def kernel(W: T.Tensor((2, 256), dtype), S: T.Tensor(2), Y: T.Tensor((2, 200))):
        with T.Kernel(1):
            for i, j in T.Parallel(2, 200):
                code = W[i, j // (8 // bits)] >> j % (8 // bits) * bits & 2**bits - 1
                Y[i, j] = (T.int32(code) - 8) * S[i]

    scales, j = np.float32([0.3, -1.7]), np.arange(200)
    codes = BYTES[:, j // (8 // bits)] >> j % (8 // bits) * bits & 2**bits - 1
    found = tw.compile(kernel, -1, target=native)(BYTES.view(dtype), scales)
    assert_same(found, (codes - 8).astype("f") * scales[:, None])


KINDS = (lambda x: x), (lambda x: (x ^ 128) - 128), (lambda x: x >> 4), (lambda x: x & 127)


def check_byte_dots(target):
    pairs = list(itertools.product(KINDS, repeat=2))

    @T.prim_func
    def kernel(X: T.Tensor((2, 256), "uint8"), Y: T.Tensor((len(pairs), 16), "int32")):
        with T.Kernel(1):
            for row, (left, right) in enumerate(pairs):
                for j in T.Parallel(16):
                    at = [64 * word + 4 * j + byte for word in range(4) for byte in range(4)][:-1]
                    Y[row, j] = sum(left(T.int32(X[0, k])) * right(T.int32(X[1, k])) for k in at)

    products = np.array([left(BYTES[0].astype(int)) * right(BYTES[1].astype(int)) for left, right in pairs])
    expected = products.reshape(-1, 4, 16, 4).swapaxes(1, 2).reshape(-1, 16, 16)[..., :-1].sum(-1)
    assert_same((compiled := tw.compile(kernel, -1, target=target))(BYTES), expected.astype(np.int32))
    return compiled


def test_products_of_bytes_go_four_at_a_time():
    code = check_byte_dots("cpu").get_kernel_source(stage="llvm")
    assert not best_instruction_set().extensions & {"pmaddwd", "sdot"} or any(
        x in code for x in ("pmadd", "vpdp", "sdot")
    )


@pytest.mark.parametrize(("name", "left"), [slow("vnni", UINT8), slow("sdot", INT8)])
def test_the_signs_are_corrected_for_each_instruction(name, left, monkeypatch):
    def step(a, b, running):
        used.append(products := a.regrouped(left).to(INT32) * b.regrouped(INT8).to(INT32))
        return sum((products.shuffle(range(byte, products.lanes, 4)) for byte in range(4)), running)

    isa, used = best_instruction_set(), []
    monkeypatch.setitem(instruction_sets(), isa.name, replace(isa, extensions=frozenset([name, "pmaddwd"])))
    monkeypatch.setattr(dots, f"_{name.upper()}", replace(getattr(dots, f"_{name.upper()}"), step=step))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    check_byte_dots("cpu")
    assert used


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_a_code_book_is_looked_up_in_registers(native, dtype):
    @T.prim_func
    def kernel(W: T.Tensor(256, "uint8"), Levels: T.Tensor(16, dtype), Y: T.Tensor(512, dtype)):
        with T.Kernel(1):
            for j in T.Parallel(512):
                Y[j] = Levels[W[j // 2] >> j % 2 * 4 & 15]

    levels, compiled = np.linspace(-1, 1, 16).astype(dtype), tw.compile(kernel, -1, target=native)
    assert_same(compiled(BYTES[0], levels), levels[np.stack([BYTES[0] & 15, BYTES[0] >> 4], -1).ravel()])
    assert native == "cpu:neon" or "gather" not in compiled.get_kernel_source(stage="llvm")
    assert ("Levels is accessed an element at a time" in str(compiled.explain())) == (native == "cpu:neon")


def test_a_table_of_16_with_any_index_is_no_code_book():
    @T.prim_func
    def kernel(W: T.Tensor(64, "int32"), Levels: T.Tensor(16, "float32"), Y: T.Tensor(64, "float32")):
        with T.Kernel(1):
            for j in T.Parallel(64):
                Y[j] = Levels[W[j]]

    levels, compiled = np.arange(1, 17, dtype="f"), tw.compile(kernel, -1, target="cpu")
    assert_same(compiled(np.arange(64, dtype="int32"), levels), np.pad(levels, (0, 48)))
    assert "Levels is accessed an element at a time" in str(compiled.explain())
