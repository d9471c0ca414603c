"""Floating-point instructions against rational arithmetic and against `ml_dtypes`."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from sim.snippets import evaluate

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
inf, nan = math.inf, math.nan

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references overflow on purpose


def samples(name, seed):
    """Finite numbers: some from the whole range, some close enough to cancel, and some with few bits, which tie."""
    random, dtype = np.random.default_rng(seed), np.dtype(TYPES[name])
    anywhere = np.frombuffer(random.bytes(100 * dtype.itemsize), dtype)
    values = np.concatenate([anywhere.astype("f8"), random.standard_normal(60), random.integers(1, 4096, 60) / 8])
    return np.where(np.isfinite(values) & (values != 0), values, 1).astype(dtype)


def rounded(exact, name, mode):
    info = ml_dtypes.finfo(TYPES[name])
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    result = MODES[mode](exact / step) * step
    if abs(result) <= float(info.max):
        return float(result)
    towards_zero = mode in ("rz", "rm" if exact > 0 else "rp")
    return (float(info.max) if towards_zero else inf) * (1 if exact > 0 else -1)


def exactly(instruction, reference, name, mode, *operands):
    rows = zip(*(each.tolist() for each in operands), strict=True)
    expected = [rounded(reference(*map(Fraction, row)), name, mode) for row in rows]
    assert evaluate(instruction, TYPES[name], *operands).astype("f8").tolist() == expected, instruction


@pytest.mark.parametrize(
    "name, mode", [("f16", "rn"), ("bf16", "rn"), *((n, m) for n in ("f32", "f64") for m in MODES)]
)
def test_arithmetic_rounds_once(name, mode):
    references = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b}
    references["fma"] = lambda a, b, c: a * b + c
    if name in ("f32", "f64"):
        references |= {"div": lambda a, b: a / b, "rcp": lambda a: 1 / a}
        references["sqrt"] = lambda a: Fraction(math.isqrt(int(a * 4**1500)), 2**1500)
    for opcode, reference in references.items():
        operands = [samples(name, seed) for seed in range(reference.__code__.co_argcount)]
        exactly(
            f"{opcode}.{mode}.{name}", reference, name, mode, *(map(abs, operands) if opcode == "sqrt" else operands)
        )
    a, b = samples(name, 0)[100:160], samples(name, 1)[100:160]
    exactly(f"fma.{mode}.{name}", references["fma"], name, mode, a, b, -(a * b))


@pytest.mark.parametrize("mode", MODES)
def test_conversions_round_once(mode):
    integers = np.random.default_rng(0).integers(-(2**63), 2**63, 256) >> np.arange(256) % 64
    for name in TYPES:
        for source in ("f32", "f64"):
            if np.dtype(TYPES[source]).itemsize > np.dtype(TYPES[name]).itemsize:
                exactly(f"cvt.{mode}.{name}.{source}", Fraction, name, mode, samples(source, 0))
        for source, dtype in {"s64": "i8", "u64": "u8", "s32": "i4", "u16": "u2"}.items():
            exactly(f"cvt.{mode}.{name}.{source}", Fraction, name, mode, integers.astype(dtype))
        x = samples(name, 0)
        whole = [MODES[mode](value) for value in x.astype("f8").tolist()]
        assert evaluate(f"cvt.{mode}i.{name}.{name}", x.dtype, x).astype("f8").tolist() == whole
        for result, dtype in {"s64": "i8", "u64": "u8", "s32": "i4", "u16": "u2"}.items():
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            assert evaluate(f"cvt.{mode}i.{result}.{name}", dtype, x).tolist() == [
                min(max(w, low), high) for w in whole
            ]


@pytest.mark.parametrize("name, dtype", [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_float8(name, dtype):
    every, largest = np.arange(256, dtype=np.uint8).view(dtype), float(ml_dtypes.finfo(dtype).max)
    widened = evaluate(f"cvt.rn.f16x2.{name}x2", "u4", every.view("u2")).view("f2")
    np.testing.assert_array_equal(widened, every.astype("f2"))
    ordered = np.sort(widened.astype("f4"))
    x = np.concatenate([ordered, (ordered + np.roll(ordered, 1)) / 2, samples("f32", 0)])
    narrowed = evaluate(f"cvt.rn.satfinite.{name}x2.f32", "u2", x[1::2].copy(), x[::2].copy()).view(dtype)
    np.testing.assert_array_equal(narrowed.astype("f4"), x.clip(-largest, largest).astype(dtype).astype("f4"))


@pytest.mark.parametrize(
    "instruction, operands, expected",
    [
        ("min.f32", [[nan, 1, 0.0, nan], [2, nan, -0.0, nan]], [2, 1, -0.0, nan]),
        ("max.NaN.f32", [[nan, 1, -0.0], [2, 3, 0.0]], [nan, 3, 0.0]),
        ("add.rm.f32", [[1, 0.0, 3e38], [-1, 0.0, 3e38]], [-0.0, 0.0, np.finfo("f4").max]),
        ("mul.rz.f32", [[-1, inf], [0, 2]], [-0.0, inf]),
        ("mul.ftz.f32", [[1e-40, -1e-30], [1e10, 1e-10]], [0.0, -0.0]),
        ("add.sat.f32", [[nan, 2, -1, 0.25], [0, 0, 0, 0.25]], [0, 1, 0, 0.5]),
        ("copysign.f32", [[-1, 1], [2, -3]], [-2, 3]),
        ("div.approx.f32", [[1, 6], [2e38, 3]], [0, 2]),
        ("ex2.approx.ftz.f32", [[3, -inf, -140]], [8, 0, 0]),
        ("rsqrt.approx.f32", [[4, 0, -1]], [0.5, inf, nan]),
        ("cvt.rna.tf32.f32", [[1 + 2**-11, -1 - 2**-11, 1 + 2**-12]], [1 + 2**-10, -1 - 2**-10, 1]),
        ("cvt.rzi.s32.f32 %r5, {1}; cvt.rn.f32.s32 {0}, %r5;", [[nan, inf]], [0, 2**31]),
        ("set.ltu.f32.f32", [[nan, 1, 2], [0, 2, 1]], [1, 1, 0]),
        ("set.ne.f32.f32", [[nan, 1], [0, 2]], [0, 1]),
        ("testp.subnormal.f32 %p1, {1}; selp.f32 {0}, 1.0, 0f40000000, %p1;", [[1e-40, 0, 1]], [1, 2, 2]),
    ],
)
def test_special_values(instruction, operands, expected):
    actual = evaluate(instruction, "f4", *np.array(operands, "f4"))
    assert list(map(repr, actual.tolist())) == list(map(repr, np.array(expected, "f4").tolist()))


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_pairs_work_on_each_half(name):
    a, b, c = (samples(name, seed) for seed in range(3))
    for opcode, operands in {"add": (a, b), "max": (a, b), "neg": (a,), "fma.rn.relu": (a, b, c)}.items():
        pairs = evaluate(f"{opcode}.{name}x2", "u4", *(each.view("u4") for each in operands))
        assert (pairs.view("u2") == evaluate(f"{opcode}.{name}", "u2", *operands)).all()
    upper = evaluate(f"setp.lt.{name}x2 %p5|{{0}}, {{1}}, {{2}};", bool, a.view("u4"), b.view("u4"))
    assert (upper == (a < b)[1::2]).all()


def test_a_computed_nan_has_the_devices_bits():
    assert evaluate("sub.f32", "u4", np.float32([inf]), np.float32([inf])).tolist() == [0x7FFFFFFF]
    for name in ("f16", "bf16"):
        assert evaluate(f"cvt.rn.{name}.f32", "u2", -np.float32([nan])).tolist() == [0x7FFF]
