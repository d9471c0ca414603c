"""CUDA's built-ins, called by name."""

import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import assert_same, formulas_of, on_each_kind_of_target, slow

import tilewright as tw
import tilewright.language as T

MODES = ("rn", "rz", "rd", "ru")
TYPES = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
TYPES |= {"int": "int32", "uint": "uint32", "ll": "int64", "ull": "uint64", "short": "int16"}
FORMATS = {
    "float16": (11, -24, 16),
    "bfloat16": (8, -133, 128),
    "float32": (24, -149, 128),
    "float64": (53, -1074, 1024),
}


def calling(dtype, name, count=1):
    return lambda *operands: T.call_extern(dtype, name, *operands[:count])


def to_whole(value, mode):
    return {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}[mode](value)


def exactly_rounded(value, dtype, mode):
    if dtype not in FORMATS:
        lowest, highest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        if value != value:
            return (lowest or 2**63) if "64" in dtype else 0
        return to_whole(min(max(value, lowest), highest), mode)
    if value == 0 or not math.isfinite(value):
        return float(value)
    (digits, least, limit), exact = FORMATS[dtype], Fraction(value)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length() + 1
    unit = Fraction(2) ** max(exponent - digits, least)
    if abs(result := to_whole(exact / unit, mode) * unit) >= 2**limit:
        goes_outwards = mode in ("rn", "ru" if value > 0 else "rd")
        result = math.inf if goes_outwards else 2**limit - 2 ** (limit - digits)
    return math.copysign(result, value)


def samples(dtype):
    random = np.random.default_rng(0)
    if "int" in dtype:
        limits, bits = np.iinfo(dtype), random.integers(0, 256, (60, np.dtype(dtype).itemsize), np.uint8)
        shifted = bits.view(dtype).ravel() >> (np.arange(60) % limits.bits).astype(dtype)
        return np.concatenate([shifted, np.array([0, limits.min, limits.max, limits.max - 1], dtype)])
    ends = [0.0, -0.0, 2.5, -3.5, 65504, 65519, 65520, -1e6, 1e-8, -1e-8, 3e-7, 1e-42, 3.4e38, 1e300, 1e-300]
    spread = random.standard_normal(46) * 2.0 ** random.integers(-30, 70, 46)
    with np.errstate(all="ignore"):
        return np.array([*ends, math.inf, -math.inf, math.nan, *spread]).astype(dtype)


@on_each_kind_of_target("cpu")
@pytest.mark.parametrize("pair", ["float2half", slow("double2float"), slow("ull2float"), slow("float2int")])
def test_conversions_round_as_their_names_say(run, pair):
    check_conversion(run, pair)


@pytest.mark.parametrize("target", ["interpret"], indirect=True)
def test_every_kind_of_conversion(run):
    for pair in [
        "float2bfloat16",
        "int2half",
        "ll2half",
        "ll2double",
        "uint2float",
        "short2bfloat16",
        "double2ull",
        "half2ll",
    ]:
        check_conversion(run, pair)


def check_conversion(run, pair):
    source, result = (TYPES[name] for name in pair.split("2"))
    values = samples(source)
    found = formulas_of(run, [calling(result, f"__{pair}_{mode}") for mode in MODES], values, values, result)
    exact = (values if "int" in source else values.astype(float)).tolist()
    expected = np.array([[exactly_rounded(value, result, mode) for value in exact] for mode in MODES], result)
    assert_same(found, expected)
    assert np.array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def signed(number, bits=32):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def low(number):
    return number % 2**32


def selected_bytes(x, y, z):
    source = (low(y) << 32 | low(x)).to_bytes(8, "little")
    return int.from_bytes(bytes(source[z >> 4 * n & 7] for n in range(4)), "little")


INTEGERS = {
    "__popc": lambda x: low(x).bit_count(),
    "__popcll": lambda x: x.bit_count(),
    "__clz": lambda x: 32 - low(x).bit_length(),
    "__clzll": lambda x: 64 - x.bit_length(),
    "__ffs": lambda x: f"{low(x):032b}"[::-1].find("1") + 1,
    "__ffsll": lambda x: f"{x:064b}"[::-1].find("1") + 1,
    "__brev": lambda x: int(f"{low(x):032b}"[::-1], 2),
    "__brevll": lambda x: int(f"{x:064b}"[::-1], 2),
    "__byte_perm": selected_bytes,
    "__mulhi": lambda x, y: signed(x) * signed(y) >> 32,
    "__umulhi": lambda x, y: low(x) * low(y) >> 32,
    "__mul64hi": lambda x, y: signed(x, 64) * signed(y, 64) >> 64,
    "__umul64hi": lambda x, y: x * y >> 64,
    "__mul24": lambda x, y: signed(signed(x, 24) * signed(y, 24)),
    "__umul24": lambda x, y: low(x % 2**24 * (y % 2**24)),
    "__sad": lambda x, y, z: low(abs(signed(x) - signed(y)) + z),
    "__usad": lambda x, y, z: low(abs(low(x) - low(y)) + z),
    "__uhadd": lambda x, y: (low(x) + low(y)) // 2,
    "__rhadd": lambda x, y: (signed(x) + signed(y) + 1) // 2,
    "__urhadd": lambda x, y: (low(x) + low(y) + 1) // 2,
    "__funnelshift_l": lambda x, y, z: low((low(y) << 32 | low(x)) << z % 32 >> 32),
    "__funnelshift_lc": lambda x, y, z: low((low(y) << 32 | low(x)) << min(low(z), 32) >> 32),
    "__funnelshift_r": lambda x, y, z: low((low(y) << 32 | low(x)) >> z % 32),
    "__funnelshift_rc": lambda x, y, z: low((low(y) << 32 | low(x)) >> min(low(z), 32)),
    "llabs": lambda x: abs(signed(x, 64)),
    "min": lambda x, y: min(x, y),
}


@pytest.mark.parametrize("target", ["interpret", *map(slow, ["cpu", "sim:sm_80", "sim:gfx942"])], indirect=True)
def test_integer_intrinsics(run):
    def formula(name, meaning):
        return lambda x, y: T.call_pure_extern("uint64", name, *(x, y, y >> 40)[: meaning.__code__.co_argcount])

    xs, ys = samples("uint64"), samples("uint64")[::-1].copy()
    found = formulas_of(run, [formula(*item) for item in INTEGERS.items()], xs, ys, "uint64")
    for (name, meaning), row in zip(INTEGERS.items(), found.tolist(), strict=True):
        operands = ((x, y, y >> 40)[: meaning.__code__.co_argcount] for x, y in np.stack([xs, ys], 1).tolist())
        assert row == [meaning(*each) % 2**64 for each in operands], name


@pytest.mark.parametrize("target", ["interpret"], indirect=True)
def test_overloads_follow_the_operands_types(run):
    a, b = samples("int32"), samples("int32")[::-1].copy()
    formulas = [
        lambda x, y: T.call_extern("int64", "__dp4a", x, y, 5),
        lambda x, y: T.call_extern("int64", "__dp4a", T.uint32(x), T.uint32(y), 5),
        calling("int64", "__hadd", 2),
    ]
    dots = [(a.view(kind).astype(int) * b.view(kind)).reshape(-1, 4).sum(1) + 5 for kind in ("int8", "uint8")]
    assert_same(formulas_of(run, formulas, a, b, "int64"), [*dots, (a.astype(int) + b) // 2])


@pytest.mark.parametrize("target", ["interpret"], indirect=True)
def test_float_functions(run):
    a, b = np.array([[0.5, 2.5, -1.5, 3.25], [2, -0.25, 4, 1.5]], np.float32)
    x, y = a.astype(float), b.astype(float)

    def halves(p, q):
        return T.call_extern("float16x2", "__floats2half2_rn", p, q)

    def hmul2(p, q):
        return T.call_extern(
            "float32", "__high2float", T.call_extern("float16x2", "__hmul2", halves(p, q), halves(q, q))
        )

    def doubled(p, q):
        high, low = (T.call_extern("int32", f"__double2{half}int", p) for half in ("hi", "lo"))
        return T.call_extern("float64", "__hiloint2double", high + (1 << 20), low)

    cases = [
        (calling("float32", "__expf"), np.exp(x)),
        (calling("float32", "tanhf"), np.tanh(x)),
        (calling("float32", "roundf"), [1, 3, -2, 3]),
        (calling("float32", "rint"), [0, 2, -2, 3]),
        (calling("float32", "fmaxf", 2), np.maximum(x, y)),
        (calling("float32", "copysignf", 2), np.copysign(x, y)),
        (calling("float32", "__fdividef", 2), x / y),
        (calling("float32", "__fsub_rn", 2), x - y),
        (calling("float32", "__saturatef"), np.clip(x, 0, 1)),
        (calling("uint32", "__float_as_uint"), a.view(np.uint32)),
        (lambda p, q: T.call_extern("float32", "__int_as_float", 0x40000000), [2] * 4),
        (lambda p, q: T.call_extern("float16", "__hadd", T.float16(p), T.float16(q)), x + y),
        (lambda p, q: T.call_intrin("float32", "tirx.sigmoid", p), 1 / (1 + np.exp(-x))),
        (lambda p, q: T.call_intrin("float32", "tir.round", p), [0, 2, -2, 3]),
        (hmul2, y * y),
        (doubled, 2 * x),
    ]
    found = formulas_of(run, [formula for formula, _ in cases], a, b, "float64")
    np.testing.assert_allclose(found, [expected for _, expected in cases], 2e-7)


@on_each_kind_of_target("cpu")
def test_warp_functions(run):
    @T.prim_func
    def kernel(X: T.Tensor((48,), "int32"), Out: T.Tensor((10, 48), "int64")):
        with T.Kernel(1, threads=48):
            t, flag = T.get_thread_binding(), T.alloc_var("int32")
            own_half = T.uint32(0xFFFF) << T.uint32(t & 16)
            Out[0, t] = T.call_extern("uint32", "__match_any_sync", 0xFFFFFFFF, X[t])
            Out[1, t] = T.match_any_sync(T.float32(X[t]) * 0.0, own_half)
            Out[2, t] = T.call_extern("uint32", "__match_all_sync", own_half, X[t], T.address_of(flag)) + flag
            Out[3, t] = T.call_extern("int32", "__reduce_add_sync", own_half, X[t])
            Out[4, t] = T.call_extern("int32", "__shfl_down_sync", own_half, X[t], 1, 16)
            Out[5, t] = T.call_extern("uint32", "__ballot_sync", own_half, X[t])
            Out[6, t] = T.match_all_sync(t // 32, T.call_extern("uint32", "__activemask"))
            T.evaluate(T.call_extern("handle", "__syncthreads"))
            Out[7, t], Out[8, t] = Out[3, 47 - t], 0
            Out[9, t] = T.call_extern("int32", "__syncthreads_count", X[t])
            if t % 3 == 0:
                Out[8, t] = T.match_any_sync(X[t])

    x = np.random.default_rng(0).integers(-2, 3, 48, np.int32)
    x[16:32], t = 7, np.arange(48)
    warp, half, bit = t[:, None] // 32 == t // 32, t[:, None] // 16 == t // 16, 1 << t % 32
    same = x[:, None] == x
    expected = [
        (warp & same) @ bit,
        (half & ((x[:, None] < 0) == (x < 0))) @ bit,
        np.where(t // 16 == 1, 0xFFFF0001, 0),
        half @ x,
        x[np.where(t % 16 == 15, t, t + 1)],
        (half & (x != 0)) @ bit,
        warp @ bit,
        (half @ x)[::-1],
        (warp & same & (t % 3 == 0)) @ bit * (t % 3 == 0),
        np.full(48, np.count_nonzero(x)),
    ]
    assert_same(run(kernel, x), np.array(expected))


@on_each_kind_of_target("cpu")
def test_memory_functions(run):
    @T.prim_func
    def kernel(X: T.Tensor((4,), "int32"), Total: T.Tensor((3,), "int32"), Out: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=4):
            T.import_source("__device__ int unused() { return 0; }")
            t = T.get_thread_binding()
            x = T.call_extern("int32", "__ldg", T.address_of(X[t]))
            Out[0, t] = T.call_extern("int32", "atomicSub", T.address_of(Total[0]), 1)
            T.call_extern("handle", "atomicOr", T.access_ptr(Total[1], "rw"), x)
            T.call_extern(
                "handle", "atomicMax", T.address_of(Total[2]), T.call_extern("int32", "__ldcg", X.access_ptr("r"))
            )
            T.call_extern("handle", "__stcs", T.address_of(Out[1, 3 - t]), x)

    total = np.zeros(3, np.int32)
    out = run(kernel, np.array([9, 2, 16, 1], np.int32), total)
    assert (total.tolist(), sorted(out[0]), out[1].tolist()) == ([-4, 27, 9], [-3, -2, -1, 0], [1, 16, 2, 9])


def test_a_trap_ends_the_launch():
    @T.prim_func
    def kernel(n: T.int32):
        with T.Kernel(1):
            if n > 0:
                T.call_extern("handle", "__trap")

    compiled = tw.compile(kernel, target="interpret")
    compiled(0)
    with pytest.raises(tw.KernelError, match="__trap"):
        compiled(1)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: T.call_extern("handle", "decode_i4"), "`decode_i4` is not .* supplied C source is not compiled"),
        (lambda: T.call_extern("int32", "__popcl", 1), "Did you mean `__popcll`"),
        (lambda: T.call_extern("__popc", 1), "takes a dtype and then the function's name"),
        (lambda: T.call_extern("int32", "__shfl_sync", 1), "`__shfl_sync` takes 3 or 4 arguments, not 1"),
        (lambda: T.call_extern("int32", "atomicAdd", 1, 1), "`atomicAdd` takes a pointer, not 1"),
        (lambda: T.call_intrin("handle", "tirx.ptx_mma"), "does not have `tirx.ptx_mma`"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                misuse()


def atomic(name, place, *operands):
    return T.call_extern(place.dtype, f"atomic{name}", T.address_of(place), *operands)


def test_exchanges_and_comparisons(run):
    @T.prim_func
    def kernel(Cells: T.Tensor(8, "int32"), Last: T.Tensor(1, "float32"), Old: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=64):
            tx, tile = T.get_thread_binding(), T.alloc_shared(64, "int64")
            Old[0, tx] = atomic("CAS", Cells[tx % 4], -1, tx)
            Old[1, tx] = atomic("Exch", Last[0], tx)
            atomic("Xor", Cells[4 + tx % 4], tx * tx)
            tile[tx] = tx % 2
            atomic("CAS", tile[tx], 1, -tx)
            Old[2, tx] = tile[tx]

    cells, last, thread = np.int32([-1, -1, -1, 99, 0, 0, 0, 0]), np.float32([64]), np.arange(64)
    old = run(kernel, cells, last)
    is_winner = thread == cells[thread % 4]
    assert is_winner.sum() == 3 and cells[3] == 99
    assert old[0].tolist() == np.where(is_winner, -1, cells[thread % 4]).tolist()
    assert sorted([*old[1], *last]) == list(range(65))
    assert cells[4:].tolist() == np.bitwise_xor.reduce((thread**2).reshape(16, 4)).tolist()
    assert old[2].tolist() == (-thread * (thread % 2)).tolist()


@pytest.mark.parametrize("frees_plainly", [False, True])
def test_a_lock_with_fences(run, frees_plainly):
    @T.prim_func
    def kernel(Lock: T.Tensor(1, "int32"), Total: T.Tensor(1, "int32")):
        with T.Kernel(5, threads=32) as b:
            if T.get_thread_binding() == 0:
                held = T.alloc_var("int32", init=1)
                while held != 0:
                    held = atomic("CAS", Lock[0], 0, 1)
                T.call_extern("handle", "__threadfence")
                Total[0] += b
                T.call_extern("handle", "__threadfence")
                if frees_plainly:
                    Lock[0] = 0
                else:
                    atomic("Exch", Lock[0], 0)

    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int32)
    run(kernel, lock, total)
    assert (lock[0], total[0]) == (0, 10)
