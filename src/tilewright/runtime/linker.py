"""Loads object code into this process."""

from __future__ import annotations

import itertools
import weakref
from collections import UserDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from tilewright.runtime import elf
from tilewright.targets.llvm.lock import LOCK

_library_numbers = itertools.count()


def link(object_code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
    """A mapping from `exports` to their addresses. The code is unloaded when the mapping is dropped.

    Symbols that are not in `imports` are looked up in the process, which has CPython's and the C library's.
    """
    with suppress(elf.Unsupported):
        return elf.Image(object_code, imports)
    from tilewright.targets.llvm.backend import llvm

    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in (names := list(exports)):
        builder.export_symbol(name)
    with LOCK:
        library = builder.link(_llvm_linker(), f"tilewright{next(_library_numbers)}")
    addresses = UserDict({name: library[name] for name in names})
    weakref.finalize(addresses, _unload, library).atexit = False
    return addresses


def _unload(library: Any) -> None:
    with LOCK:
        library.close()


@cache
def _llvm_linker() -> Any:
    from tilewright.targets.llvm.backend import llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
