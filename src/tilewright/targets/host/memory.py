"""Generated code's memory, other than its stack: variables, and the C library's heap."""

from __future__ import annotations

from tilewright.ir.dtypes import INT32, INT64
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

CACHE_LINE, PAGE, HUGE_PAGE = 64, 4096, 2 << 20
_MADV_HUGEPAGE = 14


def define_variable(module: Module, name: str, size: int, kind: str = "internal") -> None:
    """So many bytes of zeros, which start on a cache line. `kind` is LLVM's linkage, and maybe `thread_local`."""
    module.add_variable(name, f"{kind} global [{size} x i8] zeroinitializer, align {CACHE_LINE}")


def allocate(code: Code, size: Val, alignment: Val) -> Val:
    """Null if there is no memory."""
    slot = code.stack(8)
    has_failed = code.call("posix_memalign", [slot, alignment.max(8), size], INT32).ne(0)
    return code.select(has_failed, code.const(0, POINTER), code.load(slot, POINTER))


def ask_for_huge_pages(address: Val, size: Val) -> None:
    """On Linux, for memory that starts on a page."""
    address.code.call("madvise", [address, size, address.code.const(_MADV_HUGEPAGE, INT32)], INT32)


def clear(address: Val, size: Val | int) -> None:
    code = address.code
    count = size if isinstance(size, Val) else code.const(size, INT64)
    code.call("memset", [address, code.const(0, INT32), count], POINTER)
