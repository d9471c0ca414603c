"""Loads object code into this process."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import struct
import weakref
from collections import UserDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from tilewright.errors import DeviceError
from tilewright.forks import LLVM_LOCK, delaying_forks

# Loads LLVM's position-independent x86-64 ELF objects, which use only a few kinds of relocation.
#
# LLVM's own linker would do, but loading LLVM takes as long as all the rest of a cached kernel's first call. Here an
# object is one mapping: its sections, then a slot for each symbol that it reaches indirectly.


_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_WRITABLE, _ALLOCATED = 1, 2
_ABSOLUTE, _RELATIVE, _CALL = 1, 2, 4
_THROUGH_SLOT = (9, 41, 42, 43)

_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"
"""A slot is this jump, and then the address that it jumps through."""
_SLOT_BYTES = 16

_process = ctypes.CDLL(None, use_errno=True)


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Unsupported(Exception):
    """The object is for another system, or has variables or a rare kind of relocation."""


class Image(dict[str, int]):
    """The addresses of an object's symbols. The code is unloaded when this is dropped."""

    def __init__(self, binary: bytes, imports: Mapping[str, int]) -> None:
        if not binary.startswith(b"\x7fELF\x02\x01") or binary[18:20] != b"\x3e\x00":
            raise Unsupported
        start, count = struct.unpack_from("<Q12xH", binary, 40)
        sections = list(map(_Section._make, struct.iter_unpack("<IIQQQQIIQQ", binary[start : start + 64 * count])))
        contents = [binary[section.offset : section.offset + section.size] for section in sections]
        (table,) = (number for number, section in enumerate(sections) if section.kind == _SYMBOL_TABLE)
        symbols, names = list(struct.iter_unpack("<I2xHQ8x", contents[table])), contents[sections[table].link]

        places, end = {}, 0
        for number, section in enumerate(sections):
            if section.flags & _ALLOCATED:
                if section.flags & _WRITABLE:
                    raise Unsupported
                places[number] = end + -end % max(section.alignment, 1)
                end = places[number] + section.size
        slots = end + -end % _SLOT_BYTES
        self._memory = memory = mmap.mmap(-1, slots + _SLOT_BYTES * len(symbols), mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for number, place in places.items():
            memory[place : place + sections[number].size] = contents[number]

        addresses = []
        for number, (name_start, home, value) in enumerate(symbols):
            name = names[name_start : names.index(0, name_start)].decode()
            if home in places:
                address = self[name] = base + places[home] + value
            else:
                address = 0 if home or not name else imports.get(name) or _in_process(name)
            struct.pack_into("<8sQ", memory, slots + _SLOT_BYTES * number, _JUMP, address)
            addresses.append(address)

        for section, content in zip(sections, contents, strict=True):
            if section.kind == _RELOCATIONS and section.info in places:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                    at, slot = places[section.info] + offset, slots + _SLOT_BYTES * symbol
                    if kind == _ABSOLUTE:
                        struct.pack_into("<Q", memory, at, addresses[symbol] + addend)
                    elif kind in _THROUGH_SLOT:
                        struct.pack_into("<i", memory, at, slot + len(_JUMP) + addend - at)
                    elif kind in (_RELATIVE, _CALL):
                        is_far = kind == _CALL and symbols[symbol][1] not in places
                        struct.pack_into("<i", memory, at, (slot if is_far else addresses[symbol] - base) + addend - at)
                    else:
                        raise Unsupported

        if _process.mprotect(ctypes.c_void_p(base), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise DeviceError(f"this process may not run generated code: {os.strerror(ctypes.get_errno())}")


def _in_process(name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(_process, name))


# Loads object code into this process.


_library_numbers = itertools.count()


def link(object_code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
    """A mapping from `exports` to their addresses. The code is unloaded when the mapping is dropped.

    Symbols that are not in `imports` are looked up in the process, which has CPython's and the C library's.
    """
    with suppress(Unsupported):
        return Image(object_code, imports)
    with delaying_forks():
        from tilewright.targets.llvm.backend import llvm

    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in (names := list(exports)):
        builder.export_symbol(name)
    with LLVM_LOCK:
        library = builder.link(_llvm_linker(), f"tilewright{next(_library_numbers)}")
    addresses = UserDict({name: library[name] for name in names})
    weakref.finalize(addresses, _unload, library).atexit = False
    return addresses


def _unload(library: Any) -> None:
    with LLVM_LOCK:
        library.close()


@cache
def _llvm_linker() -> Any:
    with delaying_forks():
        from tilewright.targets.llvm.backend import llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
