"""The names that a C or C++ program can give to an exported function and to its parameters."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress

from tilewright.errors import ArgumentError, CompileError
from tilewright.ir.statements import Function

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue contract_assert decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_MACROS = "BUFSIZ EOF I INFINITY NAN NULL complex errno imaginary linux noreturn stderr stdin stdout unix"
_RESERVED = re.compile(
    "|".join(
        [
            *_KEYWORDS.split(),
            *_MACROS.split(),
            r"_[A-Z_]\w*",
            r"(u?int(_fast|_least)?\d+|u?intmax|u?intptr|char\d+|max_align|nullptr|ptrdiff|size|wchar)_t",
            r"(U?INT\w*|PTRDIFF|SIG_ATOMIC|SIZE|WCHAR|WINT)_(MAX|MIN|WIDTH|C)",
            r"(tilewright_|TILEWRIGHT_|DLPACK_|kDL)\w*|DL(DataType|Device|Managed|Pack|Tensor)\w*",
        ]
    )
)
"""Keywords of either language, and what compilers, the standard headers, DLPack and our own header define."""

_OTHER_FUNCTIONS = """
    _exit _fini _init _start alloca assert at_quick_exit atexit fpclassify isfinite isgreater isless isnormal main
    offsetof pthread_atfork signbit std va_arg va_copy va_end va_start
"""
"""Names that are taken, though the shared C library has no symbol for them."""


def check_names(name: str, function: Function) -> None:
    remedy = 'Choose another path. The function is named like the files: "out/dense" gives `dense`.'
    if not _IDENTIFIER.fullmatch(name):
        raise ArgumentError(f"cannot export as {name!r}, which is not a C identifier", remedy)
    if _RESERVED.fullmatch(name) or name in _OTHER_FUNCTIONS.split() or _is_in_c_library(name):
        raise ArgumentError(f"cannot export as {name!r}, which is reserved in C, in C++ or by a library", remedy)
    for param in function.params:
        if not _IDENTIFIER.fullmatch(param.name):
            problem = f"cannot export {function.name}: its parameter {param.name!r} is not a C identifier"
            raise CompileError(problem, "Use ASCII letters, digits and underscores.", function.location)


def _is_in_c_library(name: str) -> bool:
    """A function named `tanh` or `select` would take the place of the library's, in the whole program."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libm.so.6")[name]  # The search goes on to libc.
        return True
    return False


def parameter_names(function: Function) -> list[str]:
    """One that is reserved, or that is there twice, gets `arg_` before it."""
    names: list[str] = []
    for param in function.params:
        name = param.name
        while _RESERVED.fullmatch(name) or name in names:
            name = f"arg_{name}"
        names.append(name)
    return names
