"""Loads object code into this process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from tilewright.runtime import elf

_library_numbers = itertools.count()


def link(object_code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
    """A mapping from `exports` to their addresses. The code is unloaded when the mapping is dropped.

    Symbols that are not in `imports` are looked up in the process, which has CPython's and the C library's.
    """
    with suppress(elf.Unsupported):
        return elf.Image(object_code, imports)
    import llvmlite.binding as llvm

    from tilewright.targets.llvm.backend import LOCK

    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with LOCK:
        return builder.link(_llvm_linker(), f"tilewright{next(_library_numbers)}")


@cache
def _llvm_linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
