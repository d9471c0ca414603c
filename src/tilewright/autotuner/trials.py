"""Checks and times one candidate, never on tensors that belong to the caller and that it could change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from tilewright.autotuner.options import Options
from tilewright.ir.expressions import Buffer
from tilewright.kernel import JITKernel
from tilewright.runtime.drivers.libraries import first_place
from tilewright.runtime.signature import entries
from tilewright.tuning.array_kinds import copy_of
from tilewright.tuning.comparison import as_outputs, assert_outputs_close
from tilewright.tuning.profiler import copying, written_positions
from tilewright.tuning.timing import do_bench, timed

enclosing_inputs: ContextVar[list[Any] | None] = ContextVar("enclosing_inputs", default=None)


@contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Searches inside the `with` block run on these arguments, given one by one or as a list. They stay unchanged."""
    token = enclosing_inputs.set(as_outputs(tensors[0] if len(tensors) == 1 else tensors))
    try:
        yield
    finally:
        enclosing_inputs.reset(token)


class Trial:
    """One set of inputs and the reference's answer, for all candidates that have the same parameter types."""

    def __init__(self, kernel: JITKernel, options: Options, call_inputs: Sequence[object] | None) -> None:
        self._options, self._types = options, _input_types(kernel)
        self._inputs = _choose_inputs(kernel, options, call_inputs)
        self._is_on_gpu = first_place(self._inputs) is not None  # Then the wall clock sees only the launch.
        self.ref_latency: float | None = None
        self._expected: list[Any] | None = None
        if options.ref_prog is not None:
            args = list(map(copy_of, self._inputs))
            reference = partial(options.ref_prog, *args)
            result, self.ref_latency = timed(reference)
            if not options.skip_check:
                # A reference that returns nothing works in place. Timing it would change what it wrote.
                in_place = [args[position] for position in written_positions(kernel._signature)]
                self._expected = list(map(copy_of, as_outputs(result) or in_place))
            if self._is_on_gpu or self.ref_latency < options.rep:
                self.ref_latency = self._time(reference)

    def suits(self, kernel: JITKernel) -> bool:
        return _input_types(kernel) == self._types

    def measure(self, kernel: JITKernel, best_ms: float) -> float:
        """The kernel's milliseconds a call. It raises if the kernel fails or gives a wrong answer."""
        options, written = self._options, written_positions(kernel._signature)
        args = copying(self._inputs, written)
        outputs = as_outputs(kernel(*args)) or [args[position] for position in written]
        if self._expected is not None and options.manual_check_prog is not None:
            options.manual_check_prog(outputs, self._expected)
        elif self._expected is not None:
            assert_outputs_close(outputs, self._expected, options.rtol, options.atol, options.max_mismatched_ratio)
        call = partial(kernel, *args)
        _, once_ms = timed(call)
        is_enough = once_ms > options.rep or (options.early_stop and once_ms > best_ms * options.early_stop_factor)
        return once_ms if is_enough and not self._is_on_gpu else self._time(call)

    def _time(self, call: partial[Any]) -> float:
        return float(do_bench(call, self._options.warmup, self._options.rep, backend=self._options.backend))


def _input_params(kernel: JITKernel) -> list[Any]:
    return [param for position, param in enumerate(kernel.params) if position not in kernel.out_idx]


def _input_types(kernel: JITKernel) -> list[object]:
    return [
        (param.dtype, [str(entry.expected) for entry in entries(param)] if isinstance(param, Buffer) else None)
        for param in kernel._signature.inputs
    ]


def _choose_inputs(kernel: JITKernel, options: Options, call_inputs: Sequence[object] | None) -> Sequence[object]:
    if (enclosing := enclosing_inputs.get()) is not None:
        return enclosing
    if options.supply_prog is not None:
        return as_outputs(options.supply_prog(_input_params(kernel)))
    if call_inputs is not None:
        return call_inputs
    return kernel.get_profiler(options.supply_type)._get_inputs(consumer=options.ref_prog)
