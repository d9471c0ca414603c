"""The results of a kernel or an operator, found without running it. Any size may be one of PyTorch's symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from tilewright.errors import ArgumentError
from tilewright.ir.expressions import Apply, Cast, Const, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ops.dispatch import Call, Planner
from tilewright.ops.operands import Operand, Shape
from tilewright.runtime.arguments import first_tensor
from tilewright.targets.host.signature import Signature

_ON_SIZES: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.MIN: torch.sym_min,
    Op.MAX: torch.sym_max,
}


def refuse_pointers(name: str, signature: Signature) -> None:
    if signature.function.pointers:
        raise ArgumentError(f"{name}: PyTorch cannot see what a T.ptr points to", "Declare it as a T.Tensor.")


def empty_outputs(signature: Signature, args: Sequence[Any]) -> list[Any]:
    empty = getattr(first_tensor(signature, args), "new_empty", torch.empty)
    return [empty(shape, dtype=dtype) for shape, dtype in output_types(signature, args)]


def output_types(signature: Signature, args: Sequence[Any]) -> list[tuple[list[Any], Any]]:
    """The shape and dtype of each of a kernel's outputs."""
    name, given = signature.function.name, dict(zip(signature.inputs, args, strict=True))
    sizes: dict[Expr, Any] = {
        param: arg for param, arg in given.items() if isinstance(param, Var) and isinstance(arg, int | torch.SymInt)
    }
    for solution in signature.solutions:
        param, axis = solution.entry.tensor, solution.entry.axis
        if (tensor := given[param]) is None and param in signature.optional:
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != len(param.shape):
            found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, torch.Tensor) else repr(tensor)
            raise ArgumentError(f"{name}: `{param.name}`: expected a tensor of rank {len(param.shape)}, got {found}")
        entry = tensor.stride(axis) if solution.entry.is_stride else tensor.shape[axis]
        sizes[solution.size] = (entry * solution.scale - _size(solution.rest, sizes)) // solution.factor
    return [
        ([_size(extent, sizes) for extent in output.shape], getattr(torch, output.dtype.name))
        for output in signature.outputs
    ]


def _size(expr: Expr, sizes: Mapping[Expr, Any]) -> Any:
    match expr:
        case Const():
            return expr.value
        case Var() if expr in sizes:
            return sizes[expr]
        case Cast() if not expr.dtype.is_float:
            return _size(expr.value, sizes)
        case Apply() if expr.op in _ON_SIZES:
            return _ON_SIZES[expr.op](*(_size(operand, sizes) for operand in expr.args))
    raise ArgumentError(f"PyTorch cannot infer the size {expr} of a kernel's output")


class _ResultsKnown(Exception):
    """Stops a planner that has checked its call, before it looks at the sizes' values to choose a kernel."""


class _CheckedCall(Call):
    def outputs(self, usual_dtype: str, in_float32: str = "", /, **shapes: Shape) -> list[Operand]:
        super().outputs(usual_dtype, in_float32, **shapes)
        raise _ResultsKnown


def empty_results(
    name: str, planner: Planner, tensors: tuple[Any, ...], options: tuple[Any, ...], out: Any, target: Any
) -> list[Any]:
    """Those that `dispatch` would allocate. It raises for bad arguments as that does."""
    call = _CheckedCall(name, planner, tensors, options, out, target)
    with suppress(_ResultsKnown):
        planner(call, *options)
    results = call._outputs if out is None else ()
    return [tensors[0].new_empty(result.shape, dtype=getattr(torch, result.dtype)) for result in results]
