"""`T.print` in a C program: a line on its standard output, with numbers written as NumPy writes them."""

from __future__ import annotations

from collections.abc import Sequence
from string import Formatter

from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from tilewright.ir.statements import Print
from tilewright.targets.host import abi
from tilewright.targets.host.export.errors import formatted
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

_FLOAT_BYTES = 32


def define_print(module: Module) -> None:
    """A variant's printer is the function that `define_printer` makes."""
    code = Code(module, abi.PRINT, [POINTER, INT64, POINTER], INT64, exported=True)
    code.call(code.args[0], code.args[1:])
    code.finish(0)


def define_printer(module: Module, name: str, statements: Sequence[Print]) -> None:
    """A line is one call of `printf`, so that those of different threads do not mix."""
    code = Code(module, name, [INT64, POINTER], None, exported=True)
    statement, frame = code.args
    for number, stmt in enumerate(statements):
        with code.when(statement.eq(number)):
            values = iter([_printable(frame.offset(8 * slot), value.dtype) for slot, value in enumerate(stmt.values)])
            parts: list[str | Val] = []
            for text, field, *_ in Formatter().parse(stmt.text):
                parts += [text] if field is None else [text, next(values)]
            code.call("printf", formatted(code, [*parts, "\n"]), INT32, fixed=1)
    code.finish()


def _printable(slot: Val, dtype: DType) -> Val:
    code = slot.code
    if dtype.is_float:
        return _shortest(code.load(slot, FLOAT64), dtype.working)
    value = code.load(slot, INT64 if dtype.kind == "int" else UINT64)
    return code.select(value.ne(0), code.string("True"), code.string("False")) if dtype is BOOL else value


def _shortest(value: Val, dtype: DType) -> Val:
    """The fewest digits that read back as the same float."""
    code, size = value.code, value.code.elementwise("fabs", value)
    has_exponent = ((size < 1e-4) & size.ne(0)) | (size >= (1e6 if dtype is FLOAT32 else 1e16))
    text, pattern = code.stack(_FLOAT_BYTES), code.select(has_exponent, code.string("%.*e"), code.string("%.*f"))
    with code.counted(code.const(_FLOAT_BYTES, INT32), (~has_exponent).to(INT32)) as (decimals, search):
        code.call("snprintf", [text, code.const(_FLOAT_BYTES, INT64), pattern, decimals, value], INT32, fixed=3)
        read = code.call("strtod", [text, code.const(0, POINTER)], FLOAT64)
        code.exit_when(read.to(dtype).eq(value.to(dtype)), search.exit)
    return code.select(value.ne(value), code.string("nan"), text)
