"""A kernel compiled for a GPU: its variants, and the choice among them at each call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.caching import cached_property
from tilewright.config import logger
from tilewright.errors import ArgumentError
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.operators import Array
from tilewright.ir.report import Report
from tilewright.ir.traversal import map_blocks, walk
from tilewright.passes.merge_aliases import is_serial
from tilewright.runtime.arguments import BoundCall, first_tensor
from tilewright.runtime.cache.artifacts import Artifacts
from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu.device import Device
from tilewright.runtime.gpu.host import Host
from tilewright.runtime.views import is_broadcast
from tilewright.targets.gpu.alignment import SHORT_REACH, VECTOR_BYTES, Assumptions, Variant
from tilewright.targets.gpu.compiler import compile_program
from tilewright.targets.gpu.context import Architecture
from tilewright.targets.gpu.program import Program
from tilewright.targets.host.abi import for_printing
from tilewright.targets.host.guards import DISJOINT
from tilewright.targets.llvm.backend import object_code_of

DeviceFinder = Callable[[Sequence[object]], Device]
"""The device for a call with these arguments."""

_GENERAL = {False: "unaligned", True: "conservative"}
"""By whether arguments may overlap, the names of the variants that assume nothing else."""


class GpuExecutable(Executable):
    default_stage = "asm"

    def __init__(
        self, artifacts: Artifacts, target: str, architecture: Architecture, find_device: DeviceFinder
    ) -> None:
        self.signature, self.architecture = artifacts.signature, architecture
        self._artifacts, self._target, self._find_device = artifacts, target, find_device
        self._assumptions = Assumptions(self.signature.function)
        self._programs: dict[Variant, Program] = {}
        self._compiled: Program | None = None
        self._fast = self.program(Variant())
        if spilled := sorted({tensor.name for kernel in self._fast.kernels.values() for tensor in kernel.workspace}):
            text = "%s keeps %s in global memory on %s, for lack of room, which is slow. Use smaller tiles."
            logger.warning(text, self.signature.function.name, ", ".join(spilled), architecture.name)

    def program(self, variant: Variant) -> Program:
        """A saved kernel cannot hold a variant for each mix of irregular arguments. It has two that assume nothing."""
        if variant not in self._programs:
            held, name = self._artifacts.held.get(self._target, {}), self._name(variant)
            stand_in = None if name in held else held.get(_GENERAL[variant.overlapping])
            self._programs[variant] = stand_in or self._stored(self._artifacts, name, variant)
        return self._programs[variant]

    def _stored(self, artifacts: Artifacts, name: str, variant: Variant) -> Program:
        """The simulator and the driver share a program's cache entry. AMD's driver needs its object code too."""
        target, compile = self._target, partial(self._compile, variant)
        if not target.startswith("hip:"):
            return artifacts.get(target, name, compile, cached_as=self.architecture.name)

        def with_object_code() -> Program:
            program = artifacts.apart().get(target, name, compile, cached_as=self.architecture.name)
            return replace(program, object_code=object_code_of(program.llvm, self.architecture.machine))

        return artifacts.get(target, name, with_object_code)

    def _name(self, variant: Variant) -> str:
        function = self.signature.function
        number = [*function.params, *function.scratch, *function.sizes].index
        aliases = self.signature.numbered(variant.aliases)
        numbered = vars(variant) | {"irregular": sorted(map(number, variant.irregular)), "aliases": aliases}
        return ", ".join(f"{name}={value}" for name, value in numbered.items() if value) or "fast"

    def _compile_whole(self, variant: Variant) -> Program:
        return compile_program(
            self.signature.function, self.architecture, self._artifacts.schedule, variant, self._target
        )

    def _compile(self, variant: Variant) -> Program:
        program = self._compile_whole(variant)
        if variant == Variant():
            self._compiled = program
        return _for_running(program)

    def all_artifacts(self) -> dict[str, object]:
        held = dict(self._artifacts.held[self._target])
        artifacts = self._artifacts.apart()  # So that later calls do not run these slower, general variants.
        for overlapping, name in _GENERAL.items():
            if name not in held:
                held[name] = self._stored(artifacts, name, self._assumptions.general_variant(overlapping))
        return held

    def recover(self, status: int, args: Sequence[object]) -> Any:
        device = self._find_device(args)
        return self._run_on(device, BoundCall(self.signature, args, device.view, device.wanted), args)

    def _run_on(self, device: Device, call: BoundCall, args: Sequence[object]) -> Any:
        allocated, variant = call.allocate(device.new), self._variant(call)
        program = self.program(variant)
        if variant.overlapping and is_serial(program.host):
            is_unsaved = bool(variant.aliases) and self._name(variant) not in self._artifacts.held[self._target]
            self._artifacts.warn_of_serial_blocks(call.measured, is_unsaved=is_unsaved)
        Host(program, device, call.values, first_tensor(self.signature, args)).run()
        return call.result(allocated)

    @cached_property
    def _element_sizes(self) -> dict[Buffer, int]:
        """A view may take a tensor's bytes as wider elements than its own."""
        sizes: dict[Buffer, int] = {}
        for region in itertools.chain.from_iterable(map(regions_touched, walk(self.signature.function.body))):
            tensor = region.buffer.memory
            sizes[tensor] = max(sizes.get(tensor, tensor.dtype.bytes), region.buffer.dtype.bytes)
        return sizes

    def _variant(self, call: BoundCall) -> Variant:
        assumptions, signature, values = self._assumptions, self.signature, call.values
        irregular: set[Buffer | Var] = {size for size, n in assumptions.multiples.items() if values.get(size, 0) % n}
        irregular.update(unit for unit in assumptions.units if values.get(unit, 1) != 1)
        views = {tensor: values[tensor] for tensor in assumptions.tensors if tensor in signature.touched}
        for tensor, view in views.items():
            if view.size and view.ctypes.data % (size := self._element_sizes.get(tensor, view.itemsize)):
                problem = f"expected elements aligned to their size, {size}, got the address {view.ctypes.data:#x}"
                raise ArgumentError(f"{signature.function.name}: `{tensor.name}`: {problem}", "Copy it.")
            is_loose = view.ctypes.data % VECTOR_BYTES or not view.size or is_broadcast(view.shape, view.strides)
            if is_loose and not tensor.is_unaligned:
                irregular.add(tensor)
        needs_64_bit_offsets = self.architecture.has_short_offsets and any(map(_needs_64_bit_offsets, views.values()))
        overlapping = call.aliasing != DISJOINT or call.is_irregular
        return Variant(overlapping, frozenset(irregular), signature.guards.aliases(call.aliasing), needs_64_bit_offsets)

    @cached_property
    def report(self) -> Report:  # type: ignore[override]
        """A stored program has none, so it is compiled again."""
        program = self._compiled or self._compile_whole(Variant())
        report = program.report
        assert report
        resources = self.architecture.resources(program.assembly, program.kernels.values())
        for launch, kernel in program.kernels.items():
            if used := resources.get(kernel.name):
                report.measure(launch, **{name: value for name, value in vars(used).items() if name != "complaint"})
                if used.complaint:
                    report.warn(launch, "assembler", used.complaint, "Use smaller fragments, or more threads.")
                if used.spilled_bytes:
                    text = f"each thread spills {used.spilled_bytes:,} bytes of registers to memory"
                    report.warn(launch, "spills", text, "Use smaller fragments, or more threads.")
            else:
                report.note(launch, "registers", "unknown, as the vendor's assembler is not installed")
        return report

    def source(self, stage: str) -> str:
        return self._fast.assembly if stage == "asm" else self._fast.llvm

    def binary(self) -> bytes:
        return self.architecture.assemble(self._fast)


def _needs_64_bit_offsets(view: Array) -> bool:
    last = sum(stride * (size - 1) for stride, size in zip(view.strides, view.shape, strict=True))
    return bool(last + view.itemsize >= SHORT_REACH)


def _for_running(program: Program) -> Program:
    """Without the launches' statements, but for those that show a simulator where raw addresses are used."""
    kernels = {}

    def emptied(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, s.Launch):
                raw = s.Block(inner for inner in walk(stmt.body) if isinstance(inner, s.Attach))
                kernels[launch := replace(stmt, setup=s.Block(), body=raw)] = program.kernels[stmt]
                yield launch
            else:
                yield map_blocks(stmt, emptied)

    host, prints = s.Block(emptied(program.host)), list(map(for_printing, program.prints))
    return replace(program, host=host, kernels=kernels, prints=prints, report=None)
