"""PTX's type names."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.caching import cached_property
from tilewright.sim.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, TFLOAT32, Format


@dataclass(frozen=True)
class Type:
    name: str
    bits: int
    format: Format | None = None
    count: int = 1  # elements packed in a register

    @cached_property
    def size(self) -> int:
        return self.bits // 8

    @cached_property
    def signed(self) -> bool:
        return self.name[0] == "s"

    @cached_property
    def raw(self) -> np.dtype:
        """How a register holds it. One of 128 bits is a pair of these."""
        return np.dtype(bool if self.bits == 1 else f"u{min(self.size, 8)}")

    @cached_property
    def element(self) -> np.dtype:
        """An element as an integer, with the sign that the type has."""
        return (
            self.raw if self.bits == 1 else np.dtype(f"{'i' if self.signed else 'u'}{min(self.size // self.count, 8)}")
        )


def _types() -> list[Type]:
    types = [Type("pred", 1), Type("b128", 128), Type("f64", 64, FLOAT64), Type("tf32", 32, TFLOAT32)]
    types += [Type(f"{kind}{bits}", bits) for kind in "bus" for bits in (8, 16, 32, 64)]
    types += [Type(f"{kind}16x2", 32, count=2) for kind in "us"]
    for name, format in {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16, "e4m3": E4M3, "e5m2": E5M2}.items():
        bits = 8 * format.storage.itemsize
        types += [Type(name, bits, format), Type(f"{name}x2", 2 * bits, format, 2)]
    return types


TYPES = {type.name: type for type in _types()}
PRED, B16, B32, B64, S32 = (TYPES[name] for name in ("pred", "b16", "b32", "b64", "s32"))

BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
IN_MEMORY = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64", "b128")
