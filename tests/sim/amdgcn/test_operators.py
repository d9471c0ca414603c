"""Whatever LLVM selects for the language's operators must give what `ir.operators` says."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.ir import dtypes, operators
from tilewright.ir.dtypes import BOOL, FLOAT64, INT32, INT64
from tilewright.ir.operators import APPROXIMATE, Op
from tilewright.targets.llvm import conversions, expressions
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.machine import Machine
from tilewright.targets.llvm.values import POINTER

ANY = "add sub mul min max lt le eq ne"
ON_INTEGERS = f"{ANY} floordiv floormod truncdiv truncmod and or xor shl shr", "neg not abs popcount clz"
ON_FLOATS = f"{ANY} div copysign", "neg abs floor ceil trunc rint sqrt"
MATH = "pow fmod", "rsqrt exp exp2 log log2 log10 log1p tanh erf sin cos tan"
NUMBERS = [dtype for dtype in dtypes.BY_NAME.values() if dtype is not BOOL]


def samples(dtype, count, seed):
    """Random bits, small numbers and the ends of the range."""
    random = np.random.default_rng(seed)
    values = random.integers(0, 256, count * dtype.bytes, np.uint8).view(dtype.numpy)
    if dtype.is_float:
        ends = [0.0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan, dtype.format.largest, 2.0**-dtype.format.bias]
        small = random.standard_normal(count) * 10
    else:
        ends, small = [0, 1, *dtype.limits, dtype.wrap(-1)], random.integers(-70, 70, count)
    values[1::3] = small[1::3].astype(dtype.numpy)
    values[2::3] = random.choice(np.array(ends, dtype.working.numpy), count)[2::3].astype(dtype.numpy)
    if dtype.is_float8:  # arithmetic saturates, so no result is infinite
        values[np.isinf(values)] = 0
    return random.permutation(values)


def simulate(architecture, dtype, operands, outputs, uniform=False, lanes=1):
    """Each output is a type and a function of the operands. `uniform` gives an element to each wave, and so to the
    scalar unit."""
    module = Module()
    code = Code(module, "kernel", [POINTER] * (len(operands) + len(outputs)), None, exported=True)
    code.calling_convention = "amdgpu_kernel"
    index = code.call("llvm.amdgcn.workitem.id.x", [], INT32)
    index = (code.call("llvm.amdgcn.readfirstlane.i32", [index >> 6], INT32) if uniform else index).to(INT64) * lanes
    raw = [
        code.load(array.offset(index * dtype.bytes), conversions.stored_type(dtype), lanes)
        for array in code.args[: len(operands)]
    ]
    if uniform:
        raw = [
            code.intrinsic("amdgcn.readfirstlane", [each], each.dtype, overloads=[each]) if dtype.bits > 8 else each
            for each in raw
        ]
    values = [conversions.from_stored(each, dtype) for each in raw]
    for (result, function), array in zip(outputs, code.args[len(operands) :], strict=True):
        code.store(conversions.to_stored(function(*values), result), array.offset(index * result.bytes))
    code.finish()
    assembly = Compilation(module, Machine("amdgcn-amd-amdhsa", architecture, "")).assembly
    count, results = len(operands[0]), [np.zeros(len(operands[0]), result.numpy) for result, _ in outputs]
    step = 16 if uniform else 1024 * lanes
    for start in range(0, count, step):
        args = [array[start : start + step] for array in (*operands, *results)]
        tw.sim.run_amdgcn(assembly, grid=1, block=1024 if uniform else len(args[0]) // lanes, args=args)
    return results


def assert_same(actual, expected, name, ulps=0):
    actual = actual.astype(expected.dtype)
    if ulps:
        info = np.finfo(expected.dtype)
        np.testing.assert_allclose(actual, expected, ulps * info.eps, ulps * info.smallest_subnormal, err_msg=name)
        return
    np.testing.assert_array_equal(actual, expected, err_msg=name)
    if expected.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]), name)


def check_operators(architecture, dtype, names, count=1024, **options):
    cases = [(Op(name), arity) for arity, group in zip((2, 1), names, strict=True) for name in group.split()]
    outputs = [
        (
            operators.result_type(op, dtype),
            lambda *values, op=op, arity=arity: expressions.apply(op, dtype, *values[:arity]),
        )
        for op, arity in cases
    ]
    with np.errstate(all="ignore"):
        operands = [samples(dtype, count, seed) for seed in (1, 2)]
        for (op, arity), actual in zip(cases, simulate(architecture, dtype, operands, outputs, **options), strict=True):
            assert_same(actual, operators.evaluate(op, dtype, *operands[:arity]), op, ulps=4 * (op in APPROXIMATE))


def check_conversions(architecture, dtype, count=1024, **options):
    targets = [BOOL, *NUMBERS]
    outputs = [(target, lambda value, target=target: conversions.convert(value, dtype, target)) for target in targets]
    with np.errstate(all="ignore"):
        values = samples(dtype, count, 3)
        for target, actual in zip(targets, simulate(architecture, dtype, [values], outputs, **options), strict=True):
            assert_same(actual, operators.convert(values, dtype, target), target.name)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_exact_operators(dtype):
    check_operators("gfx942", dtype, ON_FLOATS if dtype.is_float else ON_INTEGERS)


@pytest.mark.parametrize("name", ["int8", "uint16", "int16", "float16", "float32"])
def test_operators_on_vectors(name):
    dtype = dtypes.BY_NAME[name]
    check_operators("gfx950", dtype, ON_FLOATS if dtype.is_float else ON_INTEGERS, lanes=2)


@pytest.mark.parametrize("name", ["int16", "int32", "uint32", "int64", "uint64"])
def test_operators_on_the_scalar_unit(name):
    check_operators("gfx942", dtypes.BY_NAME[name], ON_INTEGERS, count=64, uniform=True)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, pytest.param(FLOAT64, marks=pytest.mark.slow)], ids=str)
def test_math_functions(dtype):
    check_operators("gfx950", dtype, MATH, count=256)


@pytest.mark.parametrize("name", ["int8", "uint32", "int64", "uint64", "float64", "float32", "float16", "float8_e5m2"])
def test_conversions(name):
    check_conversions("gfx950", dtypes.BY_NAME[name])


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, FLOAT64], ids=str)
def test_division_and_square_root_round_correctly_over_the_whole_range(dtype):
    check_operators("gfx942", dtype, ("div", "sqrt"), count=1 << 15)
