"""A kernel compiled for the CPU: its variants, its launcher, and what to do when the launcher gives up."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewright.caching import cached_property
from tilewright.errors import DeviceError, KernelError
from tilewright.forks import delaying_forks
from tilewright.ir.printer import format_line
from tilewright.ir.report import Report
from tilewright.ir.statements import Print
from tilewright.runtime.arguments import BoundCall, allocate_outputs
from tilewright.runtime.cache import fingerprint
from tilewright.runtime.cache.artifacts import Artifacts
from tilewright.runtime.cpu.identity import this_cpu
from tilewright.runtime.cpu.linker import link
from tilewright.runtime.cpu.support import support
from tilewright.runtime.executable import Executable
from tilewright.targets.host import abi
from tilewright.targets.host.abi import ADDRESS, DECLINED, ObjectCode, structure
from tilewright.targets.host.guards import Aliases

if TYPE_CHECKING:
    from tilewright.runtime.cpu.clock import EntryClock
    from tilewright.targets.cpu.compiler import CompiledVariant
    from tilewright.targets.cpu.isa import InstructionSet

_ARTIFACTS = ("fast", "conservative", "launcher", "support")

_Method = structure("Method", name=ctypes.c_char_p, function=ADDRESS, flags=ctypes.c_int32, doc=ctypes.c_char_p)
_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ADDRESS, ctypes.py_object, ADDRESS)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _print(statements: Sequence[Print], number: int, frame: int) -> None:
    stmt = statements[number]
    kinds = ({"float": ctypes.c_double, "int": ctypes.c_int64}.get(v.dtype.kind, ctypes.c_uint64) for v in stmt.values)
    print(format_line(stmt, [kind.from_address(frame + 8 * slot).value for slot, kind in enumerate(kinds)]))  # type: ignore[attr-defined]


class CpuExecutable(Executable):
    default_stage = "asm"

    def __init__(self, artifacts: Artifacts, target: str) -> None:
        self.signature, self._artifacts, self._target = artifacts.signature, artifacts, target
        self._cpu = this_cpu()
        self._isa_name = target.partition(":")[2] or self._cpu.best
        self._runs_here = self._isa_name in self._cpu.instruction_sets
        self._entries = abi.Variants()
        self._overlapping: list[Any] = []
        self._names = ["fast", "conservative"]
        """Of the variants, by number."""
        self._linked: dict[str, int] = {}
        self._aliases: dict[str, Aliases] = {}
        self._libraries: list[object] = []
        self._report: Report | None = None
        self._code("fast")
        if self._runs_here:
            self._support = support(partial(self._code, "support"))
            artifacts.held[target].setdefault("support", self._support.code)
            self._entries.fast = self._entry("fast")
            self.launch = self._native_launcher()

    def _code(self, name: str) -> ObjectCode:
        compile, tuned_for = lambda: self._compile(name, self._isa()), fingerprint.cpu()
        return self._artifacts.get(self._target, name, compile, tuned_for, is_common=name == "support")

    def _isa(self) -> InstructionSet:
        with delaying_forks():
            from tilewright.targets.cpu import isa

        return isa.instruction_sets()[self._isa_name] if self._isa_name else isa.best_instruction_set()

    def _compile(self, name: str, isa: InstructionSet) -> ObjectCode:
        with delaying_forks():
            from tilewright.runtime.cpu import compiling

        if name == "support":
            return compiling.support_code(isa)
        if name == "launcher":
            return compiling.launcher_code(self.signature, isa)
        aliases = self._aliases.get(name, ())
        variant = compiling.lower(
            self.signature, isa, self._artifacts.schedule, overlapping=name != "fast", aliases=aliases
        )
        if name == "fast" and not self._report:
            self._report = variant.report
        return compiling.variant_code(variant, isa)

    def lowered(self) -> CompiledVariant:
        """The fast variant, taken through the passes again. Stored code comes with no report."""
        with delaying_forks():
            from tilewright.runtime.cpu import compiling

        return compiling.lower(self.signature, self._isa(), self._artifacts.schedule, overlapping=False)

    @property
    def report(self) -> Report:  # type: ignore[override]
        self._report = self._report or self.lowered().report
        return self._report

    def all_artifacts(self) -> dict[str, object]:
        """Where the target names an instruction set, the code is for every CPU that has it."""
        if self._target == "cpu" or self._artifacts.saved_for:
            return {name: self._code(name) for name in (*_ARTIFACTS, *self._artifacts.held[self._target])}
        with delaying_forks():
            from tilewright.targets.cpu.isa import portable_instruction_set

        isa, target = portable_instruction_set(self._isa().name), f"{self._target} on any CPU"
        artifacts = self._artifacts.apart()
        return {
            name: artifacts.get(target, name, partial(self._compile, name, isa))
            for name in (*_ARTIFACTS, *self._aliases)
        }

    def _entry(self, name: str) -> int:
        if name not in self._linked:
            code = self._code(name)
            self._libraries.append(printer := partial(_print, code.prints))
            self._linked[name] = self._load(code, abi.ENTRY, {abi.PRINTER: id(printer)})
        return self._linked[name]

    def _add_overlapping(self, aliasing: int, args: Sequence[object]) -> None:
        self.signature.admit(aliasing)
        name, aliases = "conservative", self.signature.guards.aliases(aliasing)
        in_place = f"aliases={self.signature.numbered(aliases)}"
        is_unsaved = bool(aliases and self._artifacts.saved_for) and in_place not in self._artifacts.held[self._target]
        if aliases and not is_unsaved:
            name, self._aliases[in_place] = in_place, aliases
        self._warn_if_serial(name, args, is_unsaved=is_unsaved)
        if name not in self._names:
            self._names.append(name)
        link = abi.Overlapping(aliasing, self._entry(name), self._names.index(name), self._entries.overlapping)
        self._overlapping.append(link)
        self._entries.overlapping = ctypes.addressof(link)

    def _warn_if_serial(self, name: str, args: Sequence[object], *, is_unsaved: bool = False) -> None:
        if self._code(name).is_serial:
            self._artifacts.warn_of_serial_blocks(BoundCall(self.signature, args).measured, is_unsaved=is_unsaved)

    def _load(self, code: ObjectCode, symbol: str, imports: dict[str, int]) -> int:
        library = link(code.binary, self._support.symbols | imports, [symbol])
        self._libraries.append(library)
        return int(library[symbol])

    def _native_launcher(self) -> Any:
        self._support.refresh()
        imports = {abi.VARIANTS: ctypes.addressof(self._entries)}
        self._method = _Method(b"launch", self._load(self._code("launcher"), abi.LAUNCHER, imports), _METH_FASTCALL)
        return self._launcher_with(partial(allocate_outputs, self.signature))

    def _launcher_with(self, allocate: Callable[..., list[Any]]) -> Any:
        # The function holds `allocate`, and through it everything that its code points to.
        vars(allocate)["keeps_alive"] = (self._method, self._libraries, self._entries, self._overlapping)
        return _new_function(ctypes.addressof(self._method), allocate, None)

    def recover(self, status: int, args: Sequence[object]) -> Any:
        return self._launch_checked(args) if status == DECLINED else self._retry(status, self.launch, args)

    def _retry(self, status: int, launch: Callable[..., Any], args: Sequence[object]) -> Any:
        """Launch again with the variant that was missing, or raise the error that a status stands for."""
        assert status != DECLINED, "the launcher declined arguments that passed the checks"
        if status == abi.NEEDS_CONSERVATIVE:
            self._warn_if_serial("conservative", args)
            self._entries.conservative = self._entry("conservative")
        elif status < abi.NEEDS_OVERLAPPING:
            self._add_overlapping(abi.NEEDS_OVERLAPPING - status, args)
        else:
            raise self._failure(status)
        return self._retry(result, launch, args) if type(result := launch(*args)) is int else result

    def _failure(self, status: int) -> KernelError:
        if status == abi.OUT_OF_MEMORY:
            return KernelError(f"{self.signature.function.name}: there is not enough memory for its tiles")
        variant, number = divmod(status, abi.VARIANT_STATUS)
        message, location = self._code(self._names[variant]).assertions[number % abi.DEADLOCK - 1]
        if number > abi.DEADLOCK:
            return KernelError(
                f"deadlock: every running block has been waiting for {self._support.pool.patience.value / 1e6:g} s",
                'Find the cause with target="interpret". If the wait is for another thread or process, '
                "set TILEWRIGHT_DEADLOCK_SECONDS higher.",
                location,
            )
        return KernelError(f"assertion failed: {message}", location=location)

    def _launch_checked(self, args: Sequence[object]) -> Any:
        """Explain what is wrong with the arguments or, if nothing is, run on plain views of them."""
        if not self._runs_here:
            usable = ", ".join(f'"cpu:{name}"' for name in self._cpu.instruction_sets)
            raise DeviceError(f"this CPU cannot run {self._isa_name} code", f'Use target="cpu" or {usable}.')
        call = BoundCall(self.signature, args)
        self._support.refresh()
        allocated = call.allocate()
        launch = self._launcher_with(lambda *_: [call.values[tensor] for tensor in self.signature.allocated])
        views = [call.values[param] for param in self.signature.inputs]
        if type(status := launch(*views)) is int:
            self._retry(status, launch, views)
        return call.result(allocated)

    @cached_property
    def clock(self) -> EntryClock:
        with delaying_forks():
            from tilewright.runtime.cpu.clock import EntryClock

        self._libraries.append(clock := EntryClock(self._entries, self._overlapping))
        return clock

    def source(self, stage: str) -> str:
        with delaying_forks():
            from tilewright.targets.llvm.backend import assembly_of

        code = self._code("fast")
        return assembly_of(code.llvm, code.machine) if stage == "asm" else code.llvm

    def binary(self) -> bytes:
        return self._code("fast").binary
