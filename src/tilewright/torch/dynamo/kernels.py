"""The handlers for compiled kernels, and for functions under `@tw.jit` and `@tw.autotune`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tilewright.config import target_setting
from tilewright.errors import ArgumentError
from tilewright.jit.decorator import BoundMethod, JITFunction
from tilewright.jit.kernel import JITKernel
from tilewright.jit.shortcuts import cache_key
from tilewright.runtime.arguments import first_tensor, require_count
from tilewright.targets.host.signature import Signature
from tilewright.torch.dynamo.nodes import Callee, record, value_of
from tilewright.torch.dynamo.tracer import Tracer, Variable, example, is_variable, shares_storage
from tilewright.torch.shapes import empty_outputs, output_types, refuse_pointers

_digests: WeakKeyDictionary[JITKernel, str] = WeakKeyDictionary()


def _digest(kernel: JITKernel) -> str:
    """Kernels with one digest do the same."""
    if (found := _digests.get(kernel)) is None:
        text = json.dumps([kernel._artifacts.identity()[0], kernel._target])
        found = _digests[kernel] = hashlib.sha256(text.encode()).hexdigest()
    return found


def call_kernel(tracer: Tracer, variable: Variable, /, *args: Variable, **keywords: Variable) -> Variable:
    kernel = tracer.peek(variable)
    if keywords:
        raise ArgumentError(f"{kernel.prim_func.function.name}: arguments are positional, got `{min(keywords)}=`")
    digest = _digest(kernel)
    tracer.guard(variable, lambda found: isinstance(found, JITKernel) and _digest(found) == digest, repr(kernel))
    return _record(tracer, _callee(kernel), kernel._signature, args)


def _callee(kernel: JITKernel) -> Callee:
    signature = kernel._signature
    return Callee(
        signature.function.name, _digest(kernel), None, partial(_run, kernel), partial(empty_outputs, signature)
    )


def _run(kernel: JITKernel, values: list[Any]) -> Sequence[Any]:
    found = kernel(*values)
    return found if type(found) is list else [found]


def _record(tracer: Tracer, callee: Callee, signature: Signature, args: Sequence[Any]) -> Variable:
    values = [value_of(tracer, arg) for arg in args]
    require_count(signature, values)
    refuse_pointers(callee.name, signature)
    if not isinstance(first_tensor(signature, values), torch.Tensor):
        raise ArgumentError(f"{callee.name}: with no PyTorch tensor among its arguments, it gives NumPy's arrays")
    # A backend may give the kernel copies of what it writes. What overlaps those must be in the same copies.
    tensors = {position: value for position, value in enumerate(values) if isinstance(value, torch.Tensor)}
    written = set()
    for changed, position in product(tensors.keys() & signature.written_positions, tensors):
        if shares_storage(tensors[changed], tensors[position]):
            written.add(position)
        else:
            tracer.guard_apart(tensors[changed], tensors[position])
    results = record(tracer, callee, args, written)
    return results[0] if len(results) == 1 else results


class _BoundMethod:
    """Dynamo cannot make a `BoundMethod`, which is a `partial`."""

    def __init__(self, function: Any, instance: object) -> None:
        self.func, self.args = function, (instance,)

    def __call__(self, /, *args: object, **keywords: object) -> Any:
        return self.func(*self.args, *args, **keywords)

    __getattr__: Any = BoundMethod.__getattr__


def bind(tracer: Tracer, function: Variable, instance: Variable, owner: Variable = None) -> Variable:
    is_unbound = instance.python_type() is type(None)
    return function if is_unbound else tracer.call(tracer.held(_BoundMethod), function, instance)


def compile_jit(tracer: Tracer, function: Variable, /, *args: Any, **keywords: Any) -> Variable:
    call = _JitCall(tracer, tracer.constant(function), args, keywords, may_omit_tensors=True)
    return tracer.held(call.kernel(int))


def call_jit(tracer: Tracer, variable: Variable, /, *args: Any, **keywords: Any) -> Variable:
    call = _JitCall(tracer, function := tracer.constant(variable), args, keywords, may_omit_tensors=False)
    if not function._eager.is_kernel:
        return tracer.held(call.kernel(int))
    kernel = call.kernel(optimization_hint)
    callee, signature = call.callee_for_any_size(kernel) or _callee(call.kernel(int)), kernel._signature
    results = _record(tracer, callee, signature, [call.given[param.name] for param in signature.inputs])
    return results if signature.outputs or function._out_idx is not None else None


def tuned(handler: Callable[..., Variable], tracer: Tracer, variable: Variable, /, *args: Any, **keywords: Any) -> Any:
    """Searches as the graph is traced, on real tensors. The winner is for their sizes, so the graph is too."""

    def real(argument: Variable) -> Any:
        if not isinstance(fake := example(argument), torch.Tensor):
            return tracer.constant(argument)
        for size in (*fake.shape, *fake.stride()):
            int(size)  # This adds a guard.
        return tracer.real_tensor(argument)

    function = tracer.constant(variable)
    values, named = tuple(map(real, args)), {name: real(value) for name, value in keywords.items()}
    function.compile(*values, **named)
    choice = function._choose(values, named)
    return handler(tracer, tracer.held(choice.function), *args, **keywords, **choice.keywords)


class _JitCall:
    """A call, bound to the function's parameters. Making one adds the guards on all that the function's trace reads."""

    def __init__(
        self,
        tracer: Tracer,
        function: JITFunction,
        args: tuple[Any, ...],
        keywords: Mapping[str, Any],
        *,
        may_omit_tensors: bool,
    ) -> None:
        def fixed(value: Any) -> Any:
            if type(value) is tuple:  # It may be `*args`.
                return tuple(map(fixed, value))
            return tracer.constant(value) if is_variable(value) else value

        self._function, run_time = function, function._run_time
        named = {name: value if name in run_time else fixed(value) for name, value in keywords.items()}
        self.given, self._given_sizes = function._bind_with_sizes(args, named, partial=may_omit_tensors)
        self._compile_time = {name: fixed(value) for name, value in function._compile_time(self.given).items()}
        self._run_time = {name: value_of(tracer, value) for name, value in self.given.items() if name in run_time}
        self._specialization = function._specialize(self._compile_time)
        self._sizes = function._sizes(self._specialization, self._run_time, self._given_sizes)

        name, guards, setting = function._source.function.__name__, self._specialization.guards, target_setting()
        watched = [self._compile_time[name] for name in guards.names]
        tracer.require_unchanged(guards.reads, name)
        tracer.guard(None, lambda _: target_setting() == setting and guards.hold(watched), f"all that {name} reads")

    def kernel(self, evaluate: Callable[[Any], int]) -> JITKernel:
        """For the present values of the `T.const` sizes. `int` also makes each a constant of the graph."""
        sizes = {name: evaluate(size) for name, size in self._sizes.items()}
        return self._function._kernel(self._specialization, self._compile_time, sizes)

    def callee_for_any_size(self, first: JITKernel) -> Callee | None:
        """It finds the kernel at each run, as an eager call does. None unless sizes are symbolic and can stay so."""
        if not any(isinstance(size, torch.SymInt) for size in self._sizes.values()):
            return None
        compile_time, given_sizes, traced = self._compile_time, self._given_sizes, first._signature
        try:
            outline = Signature(
                self._function._eager.outline(traced.function, compile_time, given_sizes), traced.out_idx
            )
            names = [param.name for param in outline.inputs]
            empty_outputs(outline, [self._run_time[name] for name in names])
        except Exception:  # The function has traced with numbers, but its own code may fail in any way on a symbol.
            return None
        find, checked = partial(self._function._kernel, self._specialization), WeakSet[JITKernel]()

        def run(values: list[Any]) -> Sequence[Any]:
            kernel = find(compile_time | dict(zip(names, values, strict=True)), given_sizes)
            if kernel not in checked:
                writes_more = not set(kernel._signature.written_positions) <= set(traced.written_positions)
                if writes_more or output_types(kernel._signature, values) != output_types(outline, values):
                    problem = "with these sizes it writes other arguments, or gives other results, than in the graph"
                    raise ArgumentError(f"{outline.function.name}: {problem}", "Compile with `dynamic=False`.")
                checked.add(kernel)
            return _run(kernel, values)

        description = _digest(first) + repr([list(map(str, output.shape)) for output in outline.outputs])
        identity = self._specialization, cache_key(given_sizes)
        return Callee(outline.function.name, description, identity, run, partial(empty_outputs, outline))
