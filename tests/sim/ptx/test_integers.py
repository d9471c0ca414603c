"""Integer instructions against Python's integers, following the manual's pseudocode."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from sim.snippets import evaluate

TYPES = {f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("uu", "si") for bits in (16, 32, 64)}


def samples(dtype, count):
    """Every combination of the edge cases, and then random values."""
    info, random = np.iinfo(dtype), np.random.default_rng(0)
    edges = list(
        itertools.product([0, 1, 7, info.min, info.max, info.max // 2 + 1, -1 if info.min else 2], repeat=count)
    )
    rows = np.vstack([np.array(edges, dtype), random.integers(info.min, info.max, (200, count), dtype)])
    return list(rows.T.copy())


def agrees(instruction, reference, result, *operands):
    bits = 8 * np.dtype(result).itemsize
    expected = [reference(*row) % 2**bits for row in zip(*(each.tolist() for each in operands), strict=True)]
    assert evaluate(instruction, f"u{bits // 8}", *operands).tolist() == expected, instruction


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic(name):
    dtype, bits = TYPES[name], int(name[1:])
    references = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": lambda a, b: int(Fraction(a, b)) if b else -1,
        "rem": lambda a, b: a - b * int(Fraction(a, b)) if b else -1,
        "min": lambda a, b: min(a, b),
        "max": lambda a, b: max(a, b),
        "mad.lo": lambda a, b, c: a * b + c,
        "mad.hi": lambda a, b, c: (a * b >> bits) + c,
        "sad": lambda a, b, c: abs(a - b) + c,
    }
    if name[0] == "s":
        references |= {"abs": lambda a: abs(a), "neg": lambda a: -a}
    for opcode, reference in references.items():
        agrees(f"{opcode}.{name}", reference, dtype, *samples(dtype, reference.__code__.co_argcount))
    a, b, c = samples(dtype, 3)
    for relation in ("eq", "ne", "lt", "le", "gt", "ge"):
        assert (evaluate(f"setp.{relation}.{name}", bool, a, b) == getattr(a, f"__{relation}__")(b)).all()
    if bits < 64:
        wide = f"u{bits // 4}"
        agrees(f"mul.wide.{name}", lambda a, b: a * b, wide, a, b)
        agrees(f"mad.wide.{name}", lambda a, b, c: a * b + c, wide, a, b, c.astype(wide))


@pytest.mark.parametrize("name", TYPES)
def test_shifts_and_fields(name):
    bits, (a, b) = int(name[1:]), samples(TYPES[name], 2)
    place, length = np.random.default_rng(1).choice([*range(70), 259, 2**32 - 1], (2, len(a))).astype(np.uint32)
    agrees(f"shl.b{bits}", lambda a, n: a << min(n, bits), a.dtype, a, place)
    agrees(f"shr.{name}", lambda a, n: a >> n, a.dtype, a, place)
    if bits == 16:
        return

    def extract(a, place, length):
        field, length = a >> place % 256, length % 256
        negative = name[0] == "s" and length and field >> length - 1 & 1
        return field % 2**length - negative * 2**length

    def insert(field, into, place, length):
        mask = 2 ** (length % 256) - 1 << place % 256
        return into & ~mask | field << place % 256 & mask

    agrees(f"bfe.{name}", extract, a.dtype, a, place, length)
    agrees(f"bfi.b{bits}", insert, a.dtype, a, b, place, length)
    agrees(f"popc.b{bits}", lambda a: (a % 2**bits).bit_count(), "u4", a)
    agrees(f"clz.b{bits}", lambda a: bits - (a % 2**bits).bit_length(), "u4", a)
    agrees(f"bfind.{name}", lambda a: max(a, ~a).bit_length() - 1, "u4", a)
    agrees(f"brev.b{bits}", lambda a: int(f"{a % 2**bits:0{bits}b}"[::-1], 2), a.dtype, a)


def test_instructions_on_words():
    def permute(a, b, c):
        chosen = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
        return sum((255 * (byte >> 7) if sign else byte) << 8 * i for i, (byte, sign) in enumerate(chosen))

    def signed(x, bits):
        return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def clamp(x, bits):
        return max(-(2 ** (bits - 1)), min(x, 2 ** (bits - 1) - 1))

    references = {
        "prmt.b32": permute,
        "prmt.b32.f4e": lambda a, b, c: (b << 32 | a) >> 8 * (c & 3),
        "lop3.b32 {}, {}, {}, {}, 0xCA;": lambda a, b, c: a & b | ~a & c,
        "shf.l.wrap.b32": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
        "shf.r.clamp.b32": lambda a, b, c: (b << 32 | a) >> min(c, 32),
        "dp4a.s32.u32": lambda a, b, c: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
        "dp2a.hi.u32.s32": lambda a, b, c: c + a % 2**16 * signed(b >> 16, 8) + (a >> 16) * signed(b >> 24, 8),
        "mad24.hi.s32": lambda a, b, c: (signed(a, 24) * signed(b, 24) >> 16) + c,
        "add.sat.s32": lambda a, b: clamp(signed(a, 32) + signed(b, 32), 32),
        "max.s16x2": lambda a, b: sum(max(signed(a >> i, 16), signed(b >> i, 16)) % 2**16 << i for i in (0, 16)),
        "szext.wrap.s32": lambda a, b: signed(a, b % 32) if b % 32 else 0,
        "bmsk.clamp.b32": lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32),
        "slct.b32.s32": lambda a, b, c: a if c < 2**31 else b,
        "set.hi.u32.u32": lambda a, b: -(a > b),
        "cnot.b32": lambda a: a == 0,
        "cvt.s32.s8": lambda a: signed(a, 8),
        "cvt.u16.u32": lambda a: a % 2**16,
        "cvt.sat.s8.s32": lambda a: clamp(signed(a, 32), 8),
        "cvt.pack.sat.s16.s32": lambda a, b: clamp(signed(a, 32), 16) << 16 | clamp(signed(b, 32), 16) % 2**16,
        "mov.b32 {{%h1, %h2}}, {1}; mov.b32 {0}, {{%h2, %h1}};": lambda a: a << 16 | a >> 16,
    }
    for instruction, reference in references.items():
        agrees(instruction, reference, "u4", *samples(np.uint32, reference.__code__.co_argcount))
    mask = np.full(3, 0b1011000, np.uint32)
    assert evaluate("fns.b32", "i4", mask, np.int32([3, 6, 4]), np.int32([2, -3, 3])).tolist() == [4, 3, -1]


@pytest.mark.parametrize("chain", ["add", "sub", "mad"])
def test_carries(chain):
    halves = "mov.b64 {{%r1, %r2}}, {1}; mov.b64 {{%r3, %r4}}, {2}; %s mov.b64 {0}, {{%r5, %r6}};"
    code, reference = {
        "add": ("add.cc.u32 %r5, %r1, %r3; addc.u32 %r6, %r2, %r4;", lambda a, b: a + b),
        "sub": ("sub.cc.u32 %r5, %r1, %r3; subc.u32 %r6, %r2, %r4;", lambda a, b: a - b),
        "mad": (
            "mad.lo.cc.u32 %r5, %r1, %r2, %r3; madc.hi.u32 %r6, %r1, %r2, %r4;",
            lambda a, b: a % 2**32 * (a >> 32) + b,
        ),
    }[chain]
    agrees(halves.replace("%s", code), reference, "u8", *samples(np.uint64, 2))
