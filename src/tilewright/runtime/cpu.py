"""A kernel compiled for the CPU: its variants, its launcher, and what to do when the launcher gives up."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.errors import DeviceError, KernelError
from tilewright.ir.printer import format_line
from tilewright.ir.statements import Function, Print
from tilewright.ir.traversal import rewrite_launches
from tilewright.passes.pipeline import fast_variant
from tilewright.runtime import launcher
from tilewright.runtime.arguments import BoundCall, allocate_outputs, first_tensor
from tilewright.runtime.arrays import as_torch, is_torch
from tilewright.runtime.executable import DECLINED, Executable, decline
from tilewright.runtime.linker import link
from tilewright.runtime.records import ADDRESS, structure
from tilewright.runtime.signature import Signature
from tilewright.runtime.support import support
from tilewright.schedule import Schedule
from tilewright.targets.cpu import abi
from tilewright.targets.cpu.compiler import CompiledVariant
from tilewright.targets.cpu.isa import InstructionSet, host_machine, instruction_sets
from tilewright.targets.llvm.backend import LOCK, Compilation

_Method = structure("Method", name=ctypes.c_char_p, function=ADDRESS, flags=ctypes.c_int32, doc=ctypes.c_char_p)
_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ADDRESS, ctypes.py_object, ADDRESS)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


_Printer = ctypes.CFUNCTYPE(None, ctypes.c_int64, ADDRESS)


def _print(statements: list[Print], number: int, frame: int) -> None:
    stmt = statements[number]
    kinds = ({"float": ctypes.c_double, "int": ctypes.c_int64}.get(v.dtype.kind, ctypes.c_uint64) for v in stmt.values)
    print(format_line(stmt, [kind.from_address(frame + 8 * slot).value for slot, kind in enumerate(kinds)]))  # type: ignore[attr-defined]


def _specialized(function: Function, variant: str) -> Function:
    if variant == "conservative":
        return rewrite_launches(function, lambda launch: replace(launch, in_order=True))
    return fast_variant(function)


class CpuExecutable(Executable):
    default_stage = "asm"

    def __init__(self, signature: Signature, isa: InstructionSet, schedule: Schedule) -> None:
        self.signature, self._isa, self._schedule = signature, isa, schedule
        self._variants: dict[str, CompiledVariant] = {}
        self._entries = launcher.Variants()
        self._libraries: list[object] = []
        self._add_variant("fast")
        self.report = self._variants["fast"].report
        self.launch = self._native_launcher() if isa.runs_here else decline

    def _add_variant(self, name: str) -> None:
        with LOCK:
            if name not in self._variants:
                function = _specialized(self.signature.function, name)
                variant = self._variants[name] = CompiledVariant(function, self._isa, self._schedule)
                if self._isa.runs_here:
                    printer = _Printer(partial(_print, variant.prints))
                    self._libraries.append(printer)
                    imports = {abi.PRINT: ctypes.cast(printer, ADDRESS).value or 0}
                    setattr(self._entries, name, self._load(variant.code, abi.ENTRY, imports))

    def _load(self, code: Compilation, symbol: str, imports: dict[str, int]) -> int:
        library = link(code.object_code, support().symbols | imports, [symbol])
        self._libraries.append(library)
        return int(library[symbol])

    def _native_launcher(self) -> Any:
        support().learn_types()
        code = Compilation(launcher.launcher_module(self.signature), host_machine(), optimize=False)
        address = self._load(code, launcher.LAUNCHER, {launcher.VARIANTS: ctypes.addressof(self._entries)})
        method = _Method(b"launch", address, _METH_FASTCALL, None)
        allocate = partial(allocate_outputs, self.signature)
        # The function holds `allocate`, and through it everything that its code points to.
        vars(allocate)["keeps_alive"] = (method, self._libraries, self._entries)
        return _new_function(ctypes.addressof(method), allocate, None)

    def recover(self, status: int, args: Sequence[object]) -> Any:
        if status == DECLINED:
            return self._launch_checked(args)
        if status == launcher.NEEDS_CONSERVATIVE:
            self._add_variant("conservative")
            return self._relaunch(args)
        if status == abi.OUT_OF_MEMORY:
            raise KernelError(f"{self.signature.function.name}: there is not enough memory for its tiles")
        is_conservative, number = divmod(status, launcher.CONSERVATIVE_STATUS)
        failed = self._variants["conservative" if is_conservative else "fast"].assertions[number - 1]
        raise KernelError(f"assertion failed: {failed.message}", location=failed.location)

    def _launch_checked(self, args: Sequence[object]) -> Any:
        """Explain what is wrong with the arguments or, if nothing is, run on plain views of them."""
        if not self._isa.runs_here:
            usable = ", ".join(f'"cpu:{name}"' for name, isa in instruction_sets().items() if isa.runs_here)
            raise DeviceError(f"this processor cannot run {self._isa.name} code", f'Use target="cpu" or {usable}.')
        call = BoundCall(self.signature, args)
        support().learn_types()
        result = self._relaunch([call.values[param] for param in self.signature.inputs])
        if not is_torch(first_tensor(self.signature, args)):
            return result
        return list(map(as_torch, result)) if isinstance(result, list) else as_torch(result)

    def _relaunch(self, args: Sequence[object]) -> Any:
        result = self.launch(*args)
        assert type(result) is not int or result != DECLINED, "the launcher declined arguments that passed the checks"
        return self.recover(result, args) if type(result) is int else result

    def source(self, stage: str) -> str:
        code = self._variants["fast"].code
        return code.assembly if stage == "asm" else code.text

    def binary(self) -> bytes:
        return self._variants["fast"].code.object_code
