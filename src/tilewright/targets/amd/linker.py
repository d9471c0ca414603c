"""Links an object file into the code object that HIP loads, with ROCm's comgr or else with `ld.lld`."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from tilewright.errors import CompileError

_RELOCATABLE, _EXECUTABLE = 7, 8
"""Kinds of data, in amd_comgr.h."""


def link(object_code: bytes, architecture: str) -> bytes:
    if (comgr := find_comgr()) is not None:
        return _link_with_comgr(comgr, object_code, architecture)
    if (program := find_lld()) is not None:
        return _link_with_lld(program, object_code)
    raise CompileError(
        f"linking a code object for {architecture} takes ROCm's comgr or ld.lld, and neither was found",
        "Install ROCm and set ROCM_PATH, or install lld, as with `apt install lld-22`.",
    )


def _rocm_roots() -> Iterator[Path]:
    yield from (Path(root) for name in ("ROCM_PATH", "ROCM_HOME") if (root := os.environ.get(name)))
    yield Path("/opt/rocm")


@cache
def find_comgr() -> ctypes.CDLL | None:
    """PyTorch's own comes first, where that is loaded: a second copy of LLVM beside it may not start."""
    torch = getattr(sys.modules.get("torch"), "__file__", None)
    roots = [*([Path(torch).parent] if torch else []), *_rocm_roots()]
    paths = [str(path) for root in roots for path in sorted(root.glob("lib/libamd_comgr.so*"))]
    for name in (*paths, "libamd_comgr.so.3", "libamd_comgr.so.2"):
        with suppress(OSError):
            return ctypes.CDLL(name)
    return None


@cache
def find_lld() -> str | None:
    path = os.pathsep.join([*(str(root / "llvm/bin") for root in _rocm_roots()), os.environ.get("PATH", "")])
    names = (*(f"ld.lld-{version}" for version in range(30, 18, -1)), "ld.lld")
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def _link_with_lld(program: str, object_code: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(object_code)
        command = [program, "-shared", "--no-undefined", str(source), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(f"{program} could not link the code object:\n{done.stderr.strip()}")
        return output.read_bytes()


def _link_with_comgr(comgr: ctypes.CDLL, object_code: bytes, architecture: str) -> bytes:
    def call(name: str, *args: object) -> None:
        if status := getattr(comgr, f"amd_comgr_{name}")(*args):
            raise CompileError(f"comgr could not link a code object for {architecture}: {name} gave status {status}")

    with ExitStack() as cleanup:

        def made(by: str, freed_by: str, *args: object) -> ctypes.c_uint64:
            call(by, *args, ctypes.byref(handle := ctypes.c_uint64()))
            cleanup.callback(call, freed_by, handle)
            return handle

        inputs, outputs = (made("create_data_set", "destroy_data_set") for _ in range(2))
        source, action = (
            made("create_data", "release_data", _RELOCATABLE),
            made("create_action_info", "destroy_action_info"),
        )
        call("set_data", source, ctypes.c_size_t(len(object_code)), object_code)
        call("set_data_name", source, b"kernel.o")
        call("data_set_add", inputs, source)
        call("action_info_set_isa_name", action, f"amdgcn-amd-amdhsa--{architecture}".encode())
        comgr.amd_comgr_get_version(ctypes.byref(major := ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t()))
        call("do_action", 7 if major.value >= 3 else 9, action, inputs, outputs)  # LINK_RELOCATABLE_TO_EXECUTABLE
        linked = made("action_data_get_data", "release_data", outputs, _EXECUTABLE, ctypes.c_size_t(0))
        call("get_data", linked, ctypes.byref(size := ctypes.c_size_t()), None)
        call("get_data", linked, ctypes.byref(size), contents := ctypes.create_string_buffer(size.value))
        return contents.raw
