"""CUDA's built-in functions, spelled out in the portable operations, for `T.call_extern`."""

from __future__ import annotations

from tilewright.language.cuda import conversions, floats, integers, memory, warps
from tilewright.language.cuda.declarations import Builtin

BUILTINS: dict[str, Builtin] = {
    name: builtin
    for group in (conversions, floats, integers, memory, warps)
    for name, builtin in group.BUILTINS.items()
}
