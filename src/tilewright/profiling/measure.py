"""Makes a kernel's profile: times it, counts its work, and measures the limits that apply to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from tilewright.analysis.cost import work_of_call
from tilewright.ir import build
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.statements import Function, Gemm
from tilewright.ir.traversal import expressions, subexpressions, walk
from tilewright.language.scalars import next_power_of_2
from tilewright.profiling import limits
from tilewright.profiling.hardware import Site
from tilewright.profiling.in_place import restorer
from tilewright.profiling.roofline import Profile, Roofline, Timing
from tilewright.profiling.timing import Stopwatch, wall_times
from tilewright.runtime.arguments import BoundCall
from tilewright.runtime.arrays import view_anywhere
from tilewright.runtime.cpu.executable import CpuExecutable
from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu.driver import Gpu
from tilewright.targets.host.signature import Signature

Step = Callable[[], object]

_LEAST_COPY, _LARGEST_COPY = 1 << 18, 1 << 28
"""A smaller copy would measure the call, and a larger one is no slower."""


def profile_of(
    kernel: Callable[..., Any],
    signature: Signature,
    latest_used: Callable[[], tuple[str, Executable]],
    args: Sequence[object],
    budgets: tuple[float, float],
    flops: int | None,
    size: int | None,
) -> Profile:
    call, restore, (warmup, rep) = partial(kernel, *args), restorer(signature, args), budgets
    watch = Stopwatch(call, prepare=restore)
    (target, executable), function = latest_used(), signature.function
    counted_flops, counted_size = work_of_call(function, _scalars(signature, args))
    flops, size = counted_flops if flops is None else flops, counted_size if size is None else size
    if watch.first_ms < warmup:
        watch.times(warmup)

    roofline, dtype = None, _arithmetic_type(function)
    if watch.stream:
        gpu = watch.stream[0]
        own, whole = watch.times(rep), _times_until_done(call, restore, rep, *watch.stream)
        roofline = Roofline(limits.gpu_operations_per_second(gpu, dtype), limits.gpu_bytes_per_second(gpu))
    elif isinstance(executable, CpuExecutable):
        own, whole = _times_on_cpu(call, restore, rep, executable)
        copied = min(max(next_power_of_2(max(int(size), 1)), _LEAST_COPY), _LARGEST_COPY)
        roofline = Roofline(limits.operations_per_second(dtype), _bytes_per_second(copied))
    else:
        own, whole = [], watch.times(rep)
    hardware = Site.of(target, args).hardware()
    return Profile(function.name, hardware, Timing.of(own) if own else None, Timing.of(whole), flops, size, roofline)


_bytes_per_second = lru_cache(64)(limits.bytes_per_second)


def _times_on_cpu(call: Step, restore: Step, rep: float, executable: CpuExecutable) -> tuple[list[float], list[float]]:
    """The kernel's and the whole call's, from the same calls."""
    own = []
    with executable.clock.running() as latest:

        def between_calls() -> None:
            own.append(latest())
            restore()

        whole = wall_times(call, between_calls, rep)
        return [*own[1:], latest()], whole


def _times_until_done(call: Step, restore: Step, rep: float, gpu: Gpu, stream: int) -> list[float]:
    def finish() -> None:
        call()
        gpu.synchronize(stream)

    return wall_times(finish, restore, rep)


def _scalars(signature: Signature, args: Sequence[object]) -> dict[Expr, Expr]:
    """The call's sizes and integer arguments."""
    values = BoundCall(signature, args, view_anywhere).values
    return {
        var: build.const(value, var.dtype)
        for var, value in values.items()
        if isinstance(var, Var) and var.dtype.is_integer
    }


def _arithmetic_type(function: Function) -> str:
    """The type of the fastest GEMM, if there is one, so that the limit is not understated."""
    statements = list(walk(function.body))
    if gemms := [stmt.dtype for stmt in statements if isinstance(stmt, Gemm)]:
        return min(gemms, key=lambda dtype: dtype.bytes).name
    types = {part.dtype.name for stmt in statements for part in subexpressions(expressions(stmt))}
    return "float64" if "float64" in types else "float32"
