"""Checks and times a kernel, or any function, on generated inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewright.errors import ArgumentError
from tilewright.forks import delaying_forks
from tilewright.profiling.comparison import Tolerance, assert_outputs_close, check_manually, compare
from tilewright.profiling.in_place import copying, expected_results, outputs_or_written, results_of
from tilewright.profiling.supply import TensorSupplyType, check_supply_type, generate_arguments, with_suitable_kind
from tilewright.profiling.timing import check_amounts, do_bench
from tilewright.runtime.executable import Executable
from tilewright.targets.host.signature import Signature

if TYPE_CHECKING:
    from tilewright.profiling.roofline import Profile


class Profiler:
    """From `kernel.get_profiler()`. Each method generates the kernel's inputs unless it is given `input_tensors`."""

    _defaults = Tolerance()

    def __init__(
        self,
        kernel: Callable[..., Any],
        signature: Signature,
        supply_type: TensorSupplyType,
        latest_used: Callable[[], tuple[str, Executable]],
    ) -> None:
        check_supply_type("tensor_supply_type", supply_type)
        self.func, self._signature, self._supply_type, self._latest_used = kernel, signature, supply_type, latest_used

    def __call__(self, *args: object) -> Any:
        """Call the kernel, on generated inputs if none are given."""
        return self.func(*(args or self._get_inputs()))

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """The result of `func`, by default the kernel."""
        return self._with_inputs(func, None, lambda inputs: (func or self.func)(*inputs))

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[object] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """Compare the kernel's outputs, and the tensors that it writes in place, with the reference's.

        By default every element must agree: floats within atol=1e-2 and rtol=1e-2, and integers exactly.
        """
        tolerance = Tolerance(rtol, atol, max_mismatched_ratio).or_else(self._defaults)

        def check(inputs: Sequence[object]) -> None:
            actual = results_of(*self._run(self.func, inputs))  # First, as a reference may overwrite its inputs.
            expected = expected_results(*self._run(reference_program, inputs), before=inputs)
            assert_outputs_close(actual, expected, tolerance)

        self._with_inputs(_as_reference(reference_program), input_tensors, check)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[object] | None = None,
        manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None,
    ) -> None:
        """Call `manual_check_prog` with the kernel's outputs and the reference's. It fails by raising or by False."""
        if not callable(manual_check_prog):
            raise ArgumentError(f"`manual_check_prog`: expected a function of two lists, got {manual_check_prog!r}")

        def both(inputs: Sequence[object]) -> list[list[Any]]:
            return [outputs_or_written(*self._run(func, inputs)) for func in (self.func, reference_program)]

        check_manually(manual_check_prog, *self._with_inputs(_as_reference(reference_program), input_tensors, both))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Check that `repeat` more runs on the same inputs give what the first gave, but for rounding."""
        inputs = self._get_inputs()
        first = results_of(*self._run(self.func, inputs))
        for run in range(repeat):
            for a, b in zip(results_of(*self._run(self.func, inputs)), first, strict=True):
                compare(a, b, Tolerance(), Tolerance(1e-5, 1e-8), (f"run {run + 2}", "the first run"))

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[object] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: object = None,
        early_stop_baseline: float | None = None,
    ) -> Any:
        """Milliseconds for a call of `func`, by default the kernel, timed as by `tilewright.profiler.do_bench`.

        `warmup` and `rep` are budgets in milliseconds, which `n_warmup` and `n_repeat` replace with counts. Several
        `quantiles` give a list. `dynamic_symbolic_constraints` gives the T.dynamic sizes for generated inputs.
        """
        if func is not None and not callable(func):
            raise ArgumentError(f"`func`: expected a function to time, got a {type(func).__name__}")

        def time(inputs: Sequence[object]) -> Any:
            call = partial(self.func if func is None else func, *inputs)
            budgets = (warmup, rep, n_warmup, n_repeat)
            return do_bench(call, *budgets, quantiles, backend=backend, return_mode=return_mode, device=device)

        return self._with_inputs(func, input_tensors, time, dynamic_symbolic_constraints)

    def profile(
        self,
        input_tensors: Sequence[object] | None = None,
        *,
        warmup: float = 25,
        rep: float = 100,
        flops: int | None = None,
        bytes: int | None = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Profile:
        """The kernel's own time and a whole call's, with rates and the roofline. The inputs stay unchanged.

        `flops` and `bytes` replace the counts that are made from the program.
        """
        with delaying_forks():
            from tilewright.profiling.measure import profile_of

        check_amounts(warmup=warmup, rep=rep, flops=flops or 0, bytes=bytes or 0)
        inputs = self._get_inputs(False, dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        args = copying(inputs, self._signature.written_positions)
        return profile_of(self.func, self._signature, self._latest_used, args, (warmup, rep), flops, bytes)

    def _with_inputs(
        self,
        consumer: object,
        given: Sequence[object] | None,
        use: Callable[[Sequence[object]], Any],
        sizes: Mapping[str, int] | None = None,
    ) -> Any:
        """Call `use` with the given inputs, or with generated ones of the kind that `consumer` takes."""
        if given is not None:
            return use(given)
        return with_suitable_kind(consumer, lambda kind: use(self._get_inputs(False, sizes, as_tensors=kind)))

    def _run(self, func: Callable[..., Any], inputs: Sequence[object]) -> tuple[object, Signature, list[Any]]:
        """What `func` returns, and its arguments, in which those that the kernel writes are copies."""
        args = copying(inputs, self._signature.written_positions)
        return func(*args), self._signature, args

    def _get_inputs(
        self,
        with_output: bool = False,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        *,
        as_tensors: bool | None = None,
    ) -> list[Any]:
        """Generated arguments. TileLang scripts call this too, by this name."""
        sizes = dynamic_symbolic_constraints
        return generate_arguments(
            self._signature, self._supply_type, self._latest_used()[1].home(), sizes, with_output, as_tensors
        )


def _as_reference(function: object) -> object:
    if not callable(function):
        raise ArgumentError(f"`reference_program`: expected a function, got a {type(function).__name__}")
    return function
