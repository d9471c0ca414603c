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

from tilewright.errors import ArgumentError, DeviceError
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Attach
from tilewright.ir.traversal import walk
from tilewright.jit.params import KernelParam
from tilewright.profiling.comparison import as_outputs, assert_outputs_close, check_manually
from tilewright.profiling.hardware import Site
from tilewright.profiling.in_place import expected_results, outputs_or_written
from tilewright.profiling.supply import NoInputs, TensorSupplyType, generate_arguments, kinds_for, with_suitable_kind
from tilewright.profiling.timing import Stopwatch
from tilewright.runtime.arguments import first_tensor
from tilewright.runtime.arrays import copy_of
from tilewright.targets.host.signature import Signature, entries
from tilewright.tuning.measurement import GIVEN, PROBE, Outcome, Results, argument_name
from tilewright.tuning.options import Options
from tilewright.tuning.probes import atomically_updated, make_revealing
from tilewright.tuning.snapshot import Snapshot, of_kind, on_host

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
    """One set of inputs and the reference's answer, for all candidates that use their parameters alike.

    Trials of one `family` have the same values, but for workspaces, so their candidates' results can be compared.
    """

    def __init__(
        self,
        signature: Signature,
        site: Site,
        options: Options,
        call_inputs: Sequence[object] | None,
        earlier: Sequence[Trial],
        *,
        is_timed: bool,
    ) -> None:
        self._options, self._signature, self.types = options, signature, _input_types(signature)
        given = _given_inputs(signature, options, call_inputs)
        self._inputs = inputs = _generated_inputs(signature, site, options) if given is None else list(given)
        if len(inputs) != len(signature.inputs):
            names = ", ".join(param.name for param in signature.inputs)
            raise ArgumentError(f"{signature.function.name} takes ({names}), and is tuned on {len(inputs)} arguments")
        self.family: Trial = next((trial.family for trial in earlier if self._is_like(trial.family)), self)
        for position, name in enumerate(self.types):
            if self.types[name] == self.family.types[name]:
                inputs[position] = self.family._inputs[position]
        self._example = first_tensor(signature, inputs)
        self.has_addresses = _has_addresses(signature, inputs)
        is_call = given is not None and given is call_inputs
        if self.has_addresses and is_call:
            raise NoInputs(
                f"{signature.function.name} is given raw addresses, and tuning cannot copy what lies behind them",
                "Give it memory that it may overwrite, with `set_autotune_inputs` or `supply_prog`.",
            )

        snapshot, probe = Snapshot(inputs), None
        # A reference is not probed if its inputs were supplied or generated for it.
        is_probed = options.judge == "peers" or (options.judge and is_call)
        if is_probed and not self.has_addresses and make_revealing(signature, revealing := snapshot.restore()):
            probe = Snapshot(revealing)
            if given is None and options.supply_type not in (TensorSupplyType.Zero, TensorSupplyType.One):
                snapshot, probe = probe, None
        self._snapshots = {GIVEN: snapshot, PROBE: probe}
        self.ref_latency: float | None = None
        self._expected: dict[str, list[Any]] = {}
        if options.ref_prog is not None:
            watch = self._run_reference(GIVEN, snapshot)
            if is_timed:
                self.ref_latency = _latency(watch, options)
            if probe:
                with suppress(Exception):  # It may refuse values that its caller never gave.
                    self._run_reference(PROBE, probe)
        self.checks_here = options.judge == "reference" and options.manual_check_prog is not None
        self.wants_results = self.checks_here or options.judge == "peers" or probe is not None
        sent = None if self.checks_here or not self._expected else list(map(on_host, self._expected[GIVEN]))
        try:
            self.data = pickle.dumps((snapshot, sent, probe), pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ArgumentError(f"expected tensors and numbers to tune {signature.function.name} on: {error}") from None

    def _is_like(self, other: Trial) -> bool:
        """Whether the parameters that differ in type are all workspaces, or unused."""
        return len(self.types) == len(other.types) and all(
            self.types[name] == other.types[name] or param in signature.written or param in signature.optional
            for signature in (self._signature, other._signature)
            for name, param in zip(self.types, signature.inputs, strict=True)
        )

    def _run_reference(self, name: str, snapshot: Snapshot) -> Stopwatch:
        options, signature = self._options, self._signature
        assert options.ref_prog
        args = list(map(of_kind, self._inputs, snapshot.restore()))
        watch = Stopwatch(partial(options.ref_prog, *args))
        if options.judge:
            if options.manual_check_prog:
                expected = outputs_or_written(watch.first_result, signature, args)
            else:
                expected = expected_results(watch.first_result, signature, args, snapshot.restore())
            # Timing a reference that works in place would change what it wrote.
            self._expected[name] = list(map(copy_of, expected))
        return watch

    def suits(self, signature: Signature) -> bool:
        return _input_types(signature) == self.types and _uses(signature) == _uses(self._signature)

    def initial(self, inputs: str, result: str) -> Any:
        """What a result holds where nothing has written it, or None if that is not known."""
        if result not in self.types:
            return 0
        snapshot = self._snapshots.get(inputs)
        return dict(zip(self.types, snapshot.restore(), strict=True))[result] if snapshot else None

    def mismatch(self, inputs: str, results: Results) -> Outcome | None:
        """The failure of a candidate whose results on these inputs are not the reference's."""
        if inputs not in self._expected or inputs not in results:
            return None
        actual, expected = list(results[inputs].values()), self._expected[inputs]
        try:
            if check := self._options.manual_check_prog:
                outputs = actual[: len(self._signature.outputs) or None]
                check_manually(check, [of_kind(self._example, output) for output in outputs], expected)
            else:
                assert_outputs_close(actual, expected, self._options.tolerance)
        except Exception as error:
            return Outcome.of_error(error)
        return None


def _latency(watch: Stopwatch, options: Options) -> float:
    if not watch.is_on_gpu and watch.first_ms >= options.rep:
        return watch.first_ms
    watch.times(options.warmup)
    return statistics.median(watch.times(options.rep))


def _input_types(signature: Signature) -> dict[str, object]:
    return {
        argument_name(position): (
            param.dtype,
            [str(entry.expected) for entry in entries(param)] if isinstance(param, Buffer) else None,
        )
        for position, param in enumerate(signature.inputs)
    }


def _uses(signature: Signature) -> object:
    updated = atomically_updated(signature)
    return len(signature.outputs), signature.written_positions, [param in updated for param in signature.inputs]


def _given_inputs(
    signature: Signature, options: Options, call_inputs: Sequence[object] | None
) -> Sequence[object] | None:
    if (enclosing := enclosing_inputs.get()) is not None:
        return enclosing
    if options.supply_prog is not None:
        return as_outputs(options.supply_prog(list(map(KernelParam.of, signature.inputs))))
    return call_inputs


def _generated_inputs(signature: Signature, site: Site, options: Options) -> list[Any]:
    gpu = None
    with suppress(DeviceError):  # The GPUs may all be the executor's.
        gpu = site.gpu() if options.ref_prog else None
    generate = partial(generate_arguments, signature, options.supply_type, gpu, None, False)
    reference, kinds = options.ref_prog, kinds_for(options.ref_prog)

    def tried(as_tensors: bool) -> bool:
        assert reference
        reference(*generate(as_tensors))
        return as_tensors

    if len(kinds) > 1 and not gpu:
        with suppress(Exception):  # A reference that fails on both kinds is reported when it is first needed.
            kinds = [with_suitable_kind(reference, tried)]
    return generate(kinds[0])


def _has_addresses(signature: Signature, inputs: Sequence[object]) -> bool:
    """Whether the kernel reaches memory other than through the tensors that it is given."""
    given = zip(signature.inputs, inputs, strict=True)
    tensors = {param for param, arg in given if param in signature.function.pointers and not isinstance(arg, Integral)}
    attached = (stmt for stmt in walk(signature.function.body) if isinstance(stmt, Attach))
    return any(stmt.address.variables.isdisjoint(tensors) for stmt in attached)
