"""The inputs that candidates run on, and the reference's answer. The caller's own tensors are only ever read."""

from __future__ import annotations

import pickle
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from numbers import Integral
from typing import Any

from tilewright.autotuner.options import Options
from tilewright.autotuner.snapshot import Snapshot, of_kind, on_host
from tilewright.errors import ArgumentError, DeviceError
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Attach
from tilewright.ir.traversal import walk
from tilewright.kernel import KernelParam
from tilewright.runtime.arguments import first_tensor
from tilewright.runtime.signature import Signature, entries
from tilewright.tuning.array_kinds import copy_of
from tilewright.tuning.comparison import as_outputs
from tilewright.tuning.hardware import Site
from tilewright.tuning.in_place import results_of
from tilewright.tuning.supply import generate_arguments
from tilewright.tuning.timing import Stopwatch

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

    def __init__(
        self, signature: Signature, site: Site, options: Options, call_inputs: Sequence[object] | None
    ) -> None:
        self._options, self._types = options, _input_types(signature)
        inputs = _choose_inputs(signature, site, options, call_inputs)
        if len(inputs) != len(signature.inputs):
            names = ", ".join(param.name for param in signature.inputs)
            raise ArgumentError(f"{signature.function.name} takes ({names}), and is tuned on {len(inputs)} arguments")
        self._example = first_tensor(signature, inputs)
        self.has_addresses = _has_addresses(signature, inputs)
        if self.has_addresses and inputs is call_inputs:
            raise ArgumentError(
                f"{signature.function.name} is given raw addresses, and tuning cannot copy what lies behind them",
                "Give it memory that it may overwrite, with `set_autotune_inputs` or `supply_prog`.",
            )
        snapshot = Snapshot(inputs)
        self.ref_latency: float | None = None
        self._expected: list[Any] | None = None
        if options.ref_prog is not None:
            args = list(map(of_kind, inputs, snapshot.restore()))
            watch = Stopwatch(partial(options.ref_prog, *args))
            if not options.skip_check:
                # Timing a reference that works in place would change what it wrote.
                self._expected = list(map(copy_of, results_of(watch.first_result, signature, args)))
            self.ref_latency = watch.first_ms
            if watch.is_on_gpu or watch.first_ms < options.rep:
                watch.times(options.warmup)
                self.ref_latency = statistics.median(watch.times(options.rep))
        self.checks_here = self._expected is not None and options.manual_check_prog is not None
        sent = None if self._expected is None or self.checks_here else list(map(on_host, self._expected))
        try:
            self.data = pickle.dumps((snapshot, sent), pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ArgumentError(f"expected tensors and numbers to tune {signature.function.name} on: {error}") from None

    def suits(self, signature: Signature) -> bool:
        return _input_types(signature) == self._types

    def check(self, outputs: list[Any]) -> None:
        assert self._options.manual_check_prog
        self._options.manual_check_prog([of_kind(self._example, output) for output in outputs], self._expected)


def _input_types(signature: Signature) -> list[object]:
    return [
        (param.dtype, [str(entry.expected) for entry in entries(param)] if isinstance(param, Buffer) else None)
        for param in signature.inputs
    ]


def _choose_inputs(
    signature: Signature, site: Site, options: Options, call_inputs: Sequence[object] | None
) -> Sequence[object]:
    if (enclosing := enclosing_inputs.get()) is not None:
        return enclosing
    if options.supply_prog is not None:
        return as_outputs(options.supply_prog(list(map(KernelParam.of, signature.inputs))))
    if call_inputs is not None:
        return call_inputs
    gpu = None
    with suppress(DeviceError):  # The GPUs may all be the executor's.
        gpu = site.gpu() if options.ref_prog else None
    return generate_arguments(signature, options.supply_type, gpu, consumer=options.ref_prog)


def _has_addresses(signature: Signature, inputs: Sequence[object]) -> bool:
    """Whether the kernel reaches memory other than through the tensors that it is given."""
    given = zip(signature.inputs, inputs, strict=True)
    tensors = {param for param, arg in given if param in signature.function.pointers and not isinstance(arg, Integral)}
    attached = (stmt for stmt in walk(signature.function.body) if isinstance(stmt, Attach))
    return any(stmt.address.variables.isdisjoint(tensors) for stmt in attached)
