"""How an exported kernel fails: it returns a code, and leaves a text for the thread that called it."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from tilewright.ir.dtypes import FLOAT64, INT32, INT64, UINT64
from tilewright.targets.host.memory import define_variable
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

LAST_ERROR = "tilewright_last_error"
_TEXT_BYTES = 1024  # Kernels of any release may share the text, so this can never grow.


class Failure(IntEnum):
    """The header has each, with `TILEWRIGHT_` before it."""

    ARGUMENT_ERROR = 1
    KERNEL_ERROR = 2
    DEVICE_ERROR = 3
    OUT_OF_MEMORY = 4


def define_last_error(module: Module) -> None:
    code = Code(module, LAST_ERROR, [], POINTER, exported=True)
    define_variable(module, "error_text", _TEXT_BYTES, "internal thread_local")
    text = code.address_of("error_text")
    code.finish(code.intrinsic("threadlocal.address", [text], POINTER, overloads=[text]))


def formatted(code: Code, parts: Sequence[str | Val]) -> list[Val]:
    """The arguments of a `printf` that writes these texts, strings and numbers."""
    conversions = {POINTER: "%s", FLOAT64: "%g", INT64: "%lld", UINT64: "%llu"}
    pieces = (
        part.replace("%", "%%").replace("\0", r"\0") if isinstance(part, str) else conversions[part.dtype]
        for part in parts
    )
    return [code.string("".join(pieces)), *(part for part in parts if isinstance(part, Val))]


def fail(code: Code, failure: Failure, *message: str | Val) -> None:
    text = [code.call(LAST_ERROR, [], POINTER), code.const(_TEXT_BYTES, INT64)]
    code.call("snprintf", [*text, *formatted(code, message)], INT32, fixed=3)
    code.ret(failure)
