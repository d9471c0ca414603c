"""A kernel compiled for a GPU: its variants, and the choice among them at each call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.operators import Array
from tilewright.passes.report import Report
from tilewright.runtime.arguments import BoundCall, first_tensor
from tilewright.runtime.device import Device
from tilewright.runtime.executable import Executable
from tilewright.runtime.host import Host
from tilewright.runtime.signature import Signature
from tilewright.schedule import Schedule
from tilewright.targets.gpu.alignment import SHORT_REACH, VECTOR_BYTES, Hopes, Variant
from tilewright.targets.gpu.compiler import compile_program
from tilewright.targets.gpu.plan import Architecture
from tilewright.targets.gpu.program import Program

DeviceFinder = Callable[[Sequence[object]], Device]
"""The device for a call with these arguments."""

_OVERLAP_EFFORT = 1000
"""NumPy's steps to show that interleaved arrays are apart, after which they are taken to overlap."""


class GpuExecutable(Executable):
    default_stage = "asm"

    def __init__(
        self,
        signature: Signature,
        target: str,
        architecture: Architecture,
        schedule: Schedule,
        find_device: DeviceFinder,
    ) -> None:
        self.signature, self.architecture = signature, architecture
        self._target, self._schedule, self._find_device = target, schedule, find_device
        self._hopes = Hopes(signature.function)
        self._programs: dict[Variant, Program] = {}
        self._fast = self.program(Variant())
        self.launch = self._launch

    def program(self, variant: Variant) -> Program:
        if variant not in self._programs:
            self._programs[variant] = compile_program(
                self.signature.function, self.architecture, self._schedule, variant, self._target
            )
        return self._programs[variant]

    def _launch(self, *args: object) -> Any:
        return self.run(self._find_device(args), args)

    def run(self, device: Device, args: Sequence[object]) -> Any:
        signature = self.signature
        call = BoundCall(signature, args, device.view, device.wanted)
        outputs = self._allocate(call, args, device.empty)
        values = call.values | dict(zip(signature.allocated, map(device.view, outputs), strict=True))
        Host(self.program(self._variant(values)), device, values, first_tensor(signature, args)).run()
        del outputs[len(signature.outputs) :]
        return outputs[0] if len(outputs) == 1 else outputs

    def _variant(self, values: Mapping[Buffer | Var, Any]) -> Variant:
        hopes, signature = self._hopes, self.signature
        irregular: set[Buffer | Var] = {size for size, n in hopes.multiples.items() if values.get(size, 0) % n}
        irregular.update(unit for unit in hopes.units if values.get(unit, 1) != 1)
        views = {tensor: values[tensor] for tensor in hopes.tensors if tensor in signature.touched}
        for tensor, view in views.items():
            if view.size and view.ctypes.data % view.itemsize:
                name, got = signature.function.name, f"the address {view.ctypes.data:#x}"
                raise ArgumentError(
                    f"{name}: `{tensor.name}`: expected elements aligned to their size, got {got}", "Copy it."
                )
            if view.ctypes.data % VECTOR_BYTES or not view.size or (tensor.strides and 0 in view.strides):
                irregular.add(tensor)
        is_vast = self.architecture.has_short_offsets and any(map(_is_vast, views.values()))
        variant = Variant(irregular=frozenset(irregular), is_vast=is_vast)
        overlaps = [
            (tensor, earlier)
            for earlier, tensor in itertools.combinations(views, 2)
            if (earlier in signature.written or tensor in signature.written)
            and np.may_share_memory(views[earlier], views[tensor], max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
        ]
        if any(_overlaps_itself(view) for t, view in views.items() if t.strides and t in signature.written):
            return replace(variant, overlapping=True)
        if not overlaps or not all(_is_same(views[a], views[b]) for a, b in overlaps):
            return replace(variant, overlapping=bool(overlaps))
        shared = [tensor for tensor in views if any(tensor in pair for pair in overlaps)]
        shared.sort(key=lambda tensor: tensor not in signature.written)
        firsts = {tensor: next(t for t in shared if _is_same(views[t], views[tensor])) for tensor in shared}
        return replace(variant, overlapping=True, aliases=tuple((a, b) for a, b in firsts.items() if a is not b))

    @cached_property
    def report(self) -> Report:  # type: ignore[override]
        program = self._fast
        resources = self.architecture.resources(program.assembly, program.kernels.values())
        for launch, kernel in program.kernels.items():
            if used := resources.get(kernel.name):
                program.report.measure(launch, **vars(used))
                if used.spilled_bytes:
                    text = f"each thread spills {used.spilled_bytes:,} bytes of registers to memory"
                    program.report.warn(launch, "spills", text, "Use smaller fragments, or more threads.")
            else:
                program.report.note(launch, "registers", "unknown, as the vendor's assembler is not installed")
        return program.report

    def source(self, stage: str) -> str:
        return self._fast.assembly if stage == "asm" else self._fast.llvm

    def binary(self) -> bytes:
        return self.architecture.assemble(self._fast)


def _is_vast(view: Array) -> bool:
    reaches = [stride * (size - 1) for stride, size in zip(view.strides, view.shape, strict=True) if size]
    return min(reaches, default=0) < 0 or sum(reaches) + view.itemsize >= SHORT_REACH


def _is_same(a: Array, b: Array) -> bool:
    return bool((a.ctypes.data, a.dtype, a.shape, a.strides) == (b.ctypes.data, b.dtype, b.shape, b.strides))


def _overlaps_itself(view: Array) -> bool:
    """Unless each axis steps past all that the finer ones reach."""
    reach = view.itemsize
    for stride, size in sorted(
        (abs(stride), size) for stride, size in zip(view.strides, view.shape, strict=True) if size > 1
    ):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False
