"""Each math function's error, its special values, and that it needs no library on any back end."""

import math
from functools import cache

import numpy as np
import pytest
from conftest import HARDWARE, SIMULATED
from helpers import assert_same, run_script, slow
from mpmath import mp, mpf

import tilewright as tw
import tilewright.language as T

# The largest errors in float32 and float64, in units in the last place. docs/language.md states the same.
BOUNDS = {
    "exp": (1, 1),
    "exp2": (1, 1),
    "exp10": (1, 1.5),
    "log": (1, 1),
    "log2": (2, 1.5),
    "log10": (2, 1.5),
    "log1p": (1.5, 1.5),
    "pow": (1, 1.5),
    "rsqrt": (1.5, 1.5),
    "tanh": (2, 2),
    "erf": (2, 2),
    "sigmoid": (2.5, 2.5),
    "sin": (1.5, 1.5),
    "cos": (1.5, 1.5),
    "tan": (3, 3),
    "fmod": (0, 0),
    "atan": (2, 2),
    "atan2": (2, 2),
    "asin": (2.5, 2.5),
    "acos": (2.5, 2.5),
    "sinh": (2, 2),
    "cosh": (2, 2),
    "asinh": (2.5, 2.5),
    "acosh": (2.5, 2.5),
    "atanh": (2.5, 2.5),
    "hypot": (1.5, 1.5),
}
# In float32 on a GPU, as docs/targets.md states them. The simulators round the hardware's exp2 correctly.
GPU_BOUNDS = {
    "exp2": {"simulated": 1, "nvidia": 2.5, "amd": 1},
    "exp": {"simulated": 1.25, "nvidia": 3.25, "amd": 1.75},
    "sigmoid": {"simulated": 3, "nvidia": 7, "amd": 4},
}
BINARY = ("pow", "fmod", "atan2", "hypot")
RARE = ("atan", "atan2", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh", "hypot")
COUNT = {"float32": 1 << 18, "float64": 1 << 12}

NUMPY = {
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
MPMATH = {
    "exp2": lambda x: 2**x,
    "exp10": lambda x: 10**x,
    "log2": lambda x: mp.log(x, 2),
    "pow": lambda x, y: x**y,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
}


def special_values(dtype):
    info = np.finfo(dtype)
    whole = 2.0 ** (info.nmant + 1)
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny, 0.5, 1, 1.5, 2, 3, 1e4, whole - 1, whole, 1e30]
    return np.array([sign * size for size in (*sizes, info.max, math.inf, math.nan) for sign in (1, -1)], dtype)


@cache
@np.errstate(all="ignore")
def arguments(name, dtype):
    """Every pair of special values; then any bits at all, and the ranges where the function is hardest."""
    rng, info, count = np.random.default_rng(0), np.finfo(dtype), COUNT[dtype] // 4

    def anything():
        return np.frombuffer(rng.bytes(count * info.bits // 8), dtype)

    def spread(low, high):
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(low, high, count)

    lowest, highest = info.minexp - info.nmant - 2, info.maxexp + 1
    exponents = rng.uniform(lowest, highest, count)
    near_one = 1 + spread(-info.nmant, -1)
    if name in ("sin", "cos", "tan"):
        hard = np.round(spread(0, info.nmant)) * (math.pi / 2)
        hard[0] = {"float32": 16367173 * 2.0**72, "float64": 6381956970095103 * 2.0**797}[dtype]  # The nearest of all.
    elif name.startswith("exp"):
        hard = exponents / math.log2({"exp": math.e, "exp2": 2, "exp10": 10}[name])
    elif name in ("sinh", "cosh"):
        hard = exponents * math.log(2)
    else:
        hard = (
            near_one if name.startswith("log") or name in ("pow", "asin", "acos", "acosh", "atanh") else spread(-3, 4)
        )
    x = np.concatenate([anything(), hard, rng.uniform(-2, 4, count), spread(-30, 30)], dtype=dtype)
    y = np.concatenate([anything(), anything(), spread(-30, 3), spread(-30, 30)], dtype=dtype)
    if name == "pow":
        y = (np.tile(exponents, 4) / np.log2(abs(x))).astype(dtype)
        y = np.where(x < 0, np.round(y), y)
    if name in ("atan2", "hypot"):
        y[count : 3 * count] = x[count : 3 * count] * np.tile(spread(-2, 2), 2)
        y[: count // 2] = x[: count // 2] * spread(-2, 2)[::2]
    pairs = np.meshgrid(special_values(dtype), special_values(dtype))
    return [np.concatenate([special.ravel(), rest]) for special, rest in zip(pairs, (x, y), strict=True)]


@cache
@np.errstate(all="ignore")
def reference(name, dtype):
    """The true results, each as the nearest float and how many last places it lies beyond that."""
    args = [each.astype(np.float64) for each in arguments(name, dtype)[: 1 + (name in BINARY)]]
    wide = (NUMPY.get(name) or getattr(np, name))(*args)
    nearest = wide.astype(dtype)
    beyond = (wide - nearest) / last_place(nearest)
    if dtype == "float64" and name != "fmod":
        function = MPMATH.get(name) or getattr(mp, name)
        with mp.workprec(160):
            for n in np.flatnonzero(np.isfinite(wide) & (wide != 0) & np.isfinite(args).all(axis=0)):
                exact = function(*(mpf(each[n]) for each in args))
                nearest[n] = float(exact)
                beyond[n] = (exact - nearest[n]) / last_place(nearest[n])
    return nearest, beyond


def last_place(values):
    return np.spacing(np.minimum(abs(values), np.finfo(values.dtype).max * 0.75))


@np.errstate(all="ignore")
def largest_error(name, found):
    """Checks infinities, NaN and the sign of zero on the way."""
    nearest, beyond = reference(name, found.dtype.name)
    is_exact = ~np.isfinite(nearest) | ((nearest == 0) & (abs(beyond) < 1e-9))
    assert_same(found[is_exact], nearest[is_exact])
    assert_same(np.signbit(found[~np.isnan(nearest)]), np.signbit(nearest[~np.isnan(nearest)]))
    errors = abs((found.astype(np.float64) - nearest) / last_place(nearest) - beyond)
    # As the formula does in NumPy, the sigmoid gives zero once the exponential overflows.
    is_flushed = (name == "sigmoid") & (found == 0) & (nearest <= 1 / np.finfo(found.dtype).max)
    return errors[~is_exact & ~is_flushed].max(initial=0)


def apply(name, target, x, y, width=64):
    """The function of each element, `width` at a time."""
    array = T.Tensor((len(x) // width, width), x.dtype)

    @T.prim_func
    def kernel(X: array, Y: array, Z: array):
        with T.Kernel(1):
            for row in T.serial(len(x) // width):
                for i in T.Parallel(width) if width > 1 else T.serial(1):
                    Z[row, i] = getattr(T, name)(*[X[row, i], Y[row, i]][: 1 + (name in BINARY)])

    return tw.compile(kernel, -1, target=target)(x.reshape(-1, width), y.reshape(-1, width)).ravel()


@pytest.mark.parametrize("dtype", COUNT)
@pytest.mark.parametrize("name", [slow(name) if name in RARE else name for name in BOUNDS])
def test_error_is_within_its_bound_everywhere(native, name, dtype):
    found = apply(name, native, *arguments(name, dtype))
    assert largest_error(name, found) <= BOUNDS[name][dtype == "float64"]


@pytest.mark.parametrize("gpu", [SIMULATED[0], SIMULATED[-1], *HARDWARE], indirect=True)
@pytest.mark.parametrize("name", ["exp2", "exp", slow("sigmoid")])
def test_a_gpu_uses_its_own_exponential_within_the_bound(request, gpu, name):
    vendor = "amd" if "gfx" in gpu else "nvidia"
    x, _ = arguments(name, "float32")
    array = T.Tensor(len(x), x.dtype)

    @T.prim_func
    def kernel(X: array, Z: array):
        with T.Kernel(T.ceildiv(len(x), 8192), threads=1024) as block:
            for i in T.Parallel(8192):
                Z[block * 8192 + i] = getattr(T, name)(X[block * 8192 + i])

    compiled = tw.compile(kernel, -1, target=gpu)
    bound = GPU_BOUNDS[name][vendor if request.node.get_closest_marker("gpu") else "simulated"]
    assert largest_error(name, compiled(x)) <= bound
    assert {"amd": "v_exp_f32", "nvidia": "ex2.approx"}[vendor] in compiled.get_kernel_source()


@pytest.mark.parametrize("name", ["exp", "log", "erf", "rsqrt", "sin", "pow", "fmod"])
def test_a_result_does_not_depend_on_the_number_of_lanes(name):
    x, y = (each[: 48 * 40] for each in arguments(name, "float32"))
    expected = apply(name, "cpu", x, y)
    for width in (1, 3):
        assert_same(apply(name, "cpu", x, y, width), expected)


@pytest.mark.parametrize("dtype", COUNT)
def test_whole_results_are_exact(native, dtype):
    def check(name, x, y, expected):
        assert_same(apply(name, native, x.astype(dtype), y.astype(dtype)), expected.astype(dtype))

    n = np.arange(64.0)
    check("log2", 2 ** (n * 4 - 149), n, n * 4 - 149)
    check("exp2", n * 4 - 149, n, 2 ** (n * 4 - 149))
    check("log10", 10 ** (n % 11), n, n % 11)
    check("rsqrt", 4 ** (n * 2 - 74), n, 2 ** (74 - n * 2))
    check("pow", n // 4 - 5, n % 7, (n // 4 - 5) ** (n % 7))


@pytest.mark.parametrize("dtype", COUNT)
@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturating_functions_reach_one_and_never_pass_it(native, name, dtype):
    x = np.append(np.linspace(2, 21, 1 << 18)[1:], math.inf).astype(dtype)
    found = apply(name, native, x, x)
    assert found.max() == 1 and (found[x > 20] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "machine",
    [
        ("nvptx64-nvidia-cuda", "sm_80", ""),
        ("amdgcn-amd-amdhsa", "gfx942", ""),
        ("x86_64-unknown-linux-gnu", "x86-64-v3", ""),
        ("aarch64-unknown-linux-gnu", "generic", "+neon"),
    ],
    ids=lambda machine: machine[0],
)
def test_no_function_needs_a_library(tmp_path, machine):
    """In a process of its own, which LLVM ends if it meets an operation that it has no instructions for."""
    source = f"""
        import struct
        import llvmlite.binding as llvm
        from tilewright.ir.dtypes import FLOAT32, FLOAT64
        from tilewright.ir.operators import APPROXIMATE, Op
        from tilewright.targets.llvm.backend import Machine, target_machine
        from tilewright.targets.llvm.builder import Code, Module
        from tilewright.targets.llvm.expressions import apply

        machine, module = Machine(*{machine}), Module()
        ops = [*APPROXIMATE, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.DIV, Op.COPYSIGN, Op.FMA]
        arities = dict.fromkeys((Op.POW, Op.FMOD, Op.DIV, Op.COPYSIGN, Op.ATAN2, Op.HYPOT), 2) | {{Op.FMA: 3}}
        for dtype in (FLOAT32, FLOAT64):
            for op in ops:
                code = Code(module, f"test_{{op}}_{{dtype}}", [dtype] * 3, dtype, exported=True)
                code.finish(apply(op, dtype, *code.args[: arities.get(op, 1)]))
        parsed = llvm.parse_assembly(str(module))
        parsed.triple, parsed.data_layout = machine.triple, str(target_machine(machine).target_data)
        parsed.verify()
        if "nvptx" in machine.triple:
            lines = target_machine(machine).emit_assembly(parsed).splitlines()
            defined = sum(".visible .func" in line for line in lines)
            undefined = sum(".extern" in line for line in lines)
        else:
            elf = target_machine(machine).emit_object(parsed)
            (start,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
            sections = struct.iter_unpack("<4xI16xQQ24x", elf[start : start + 64 * count])
            offset, size = next((offset, size) for kind, offset, size in sections if kind == 2)
            symbols = list(struct.iter_unpack("<4xBxH16x", elf[offset + 24 : offset + size]))
            defined = sum(info == 0x12 for info, _ in symbols)
            undefined = sum(section == 0 for _, section in symbols)
        print(defined - 2 * len(ops), undefined)
    """
    assert run_script(tmp_path, source).split() == ["0", "0"]
