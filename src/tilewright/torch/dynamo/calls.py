"""The handler of each function that is marked `in_graph`. It takes the call's variables, and gives its result's."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.comptime import comptime

from tilewright.dynamo import marked_code
from tilewright.errors import ArgumentError
from tilewright.jit.shortcuts import cache_key
from tilewright.ops import PackedWeight
from tilewright.ops.dispatch import dispatch
from tilewright.runtime.autograd import USE_AN_OPERATOR
from tilewright.torch.dynamo.kernels import bind, call_jit, call_kernel, compile_jit, tuned
from tilewright.torch.dynamo.nodes import Callee, record
from tilewright.torch.dynamo.score_mod import trace_score_mod
from tilewright.torch.dynamo.tracer import Tracer, Variable, breaking_graph_on_error, example, never_compile
from tilewright.torch.shapes import empty_results

for _code in marked_code:
    never_compile(_code)


def handle(args: tuple[object, ...], keywords: dict[str, object]) -> object:
    """Only Dynamo runs this. `comptime` has no result, so `_handle` assigns one."""
    result = None
    comptime(_handle)
    return result


def _handle(context: Any) -> None:
    tracer = Tracer(context)
    args, keywords = tracer.items(tracer.locals["args"]), tracer.entries(tracer.locals["keywords"])
    with breaking_graph_on_error():
        if tracer.is_exporting:
            raise ArgumentError("an exported program could not make this call in another process", USE_AN_OPERATOR)
        tracer.locals["result"] = tracer.variable(_HANDLERS[tracer.caller_name](tracer, *args, **keywords))


def _operator(
    tracer: Tracer,
    name: Variable,
    planner: Variable,
    tensors: Variable,
    options: Variable,
    out: Variable,
    target: Variable,
    scalars: Variable = None,
) -> Variable:
    """Dynamo traces each of `ops` as far as `dispatch`."""
    name, planner, options, target = map(tracer.constant, (name, planner, options, target))
    has_tuple, inputs = out.python_type() is tuple, tracer.items(tensors)
    outs = tracer.items(out) if has_tuple else [out]
    first_out, first_scalar = len(inputs), len(inputs) + len(outs)

    def dispatched(values: list[Any]) -> tuple[Any, Any, Any, Any, Any, Any]:
        given = tuple(values[first_out:first_scalar]) if has_tuple else values[first_out]
        return name, planner, tuple(values[:first_out]), options, given, target

    def run(values: list[Any]) -> Sequence[Any]:
        numbers = tuple([value() if callable(value) else value for value in values[first_scalar:]])
        found = dispatch(*dispatched(values), numbers)
        return () if values[first_out] is not None else found if type(found) is tuple else (found,)

    description = f"{planner.__module__}.{planner.__name__}{options}"
    identity = planner, cache_key(options), target
    callee = Callee(name, description, identity, run, lambda values: empty_results(*dispatched(values)))
    arguments = [*inputs, *outs, *(() if scalars is None else tracer.items(scalars))]
    results = record(tracer, callee, arguments, range(first_out, first_scalar))
    return out if not results else results[0] if len(results) == 1 else tuple(results)


def _new_seed(tracer: Tracer) -> Variable:
    """`_operator` calls it at each run. Each is another object, so no backend takes two draws for one."""
    return tracer.held(lambda: secrets.randbits(64))


def _packed_arrays(tracer: Tracer, weight: Variable, activations: Variable) -> Variable:
    """They are inputs of the graph, which therefore serves any weight of the same shape and encoding."""
    if not isinstance(fake := example(activations), torch.Tensor):
        raise ArgumentError(f"matmul: `a`: expected a tensor, got a {activations.python_type().__name__}")
    key, there = str(fake.device), torch.empty(0, device=fake.device)

    def provide_tensors(found: object) -> bool:
        if type(found) is PackedWeight and key not in found._copies:
            found._copies[key] = found.arrays_for(there)
        return type(found) is PackedWeight

    # A value's own guards run before those on its parts.
    provide_tensors(tracer.peek(weight))
    tracer.guard(weight, provide_tensors, "a packed weight")
    return tracer.entry_of_attribute(weight, "_copies", key)


def _refuse(problem: str, remedy: str, /, *_: object, **__: object) -> NoReturn:
    raise ArgumentError(problem, remedy)


_HANDLERS: dict[str, Callable[..., Variable]] = {
    "operator": _operator,
    "new_seed": _new_seed,
    "packed_arrays": _packed_arrays,
    "packing": partial(_refuse, "weights are packed and unpacked by NumPy", "Do that outside the compiled function."),
    "building": partial(_refuse, "the compiled function makes a kernel", "Make it outside, or in a @tw.jit factory."),
    "score_mod": trace_score_mod,
    "kernel": call_kernel,
    "bind": bind,
    "jit_call": call_jit,
    "jit_compile": compile_jit,
    "tuned_call": partial(tuned, call_jit),
    "tuned_compile": partial(tuned, compile_jit),
}
