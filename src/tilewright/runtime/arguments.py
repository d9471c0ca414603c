"""Checks a call's arguments in Python. The native launcher makes the same checks, and leaves the explaining to this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expressions import Buffer, Const, Expr, Var
from tilewright.ir.operators import Array
from tilewright.runtime.arrays import Unusable, host_view, is_masked, is_torch, new_like_kind, require_memory
from tilewright.targets.host.signature import Entry, Signature, entries


class BoundCall:
    """The checked inputs of one call: `values` has a NumPy view for each tensor, and a number for each other name."""

    def __init__(
        self,
        signature: Signature,
        args: Sequence[object],
        view: Callable[[object], Array] = host_view,
        wanted: str = "NumPy array or PyTorch tensor on the CPU",
    ) -> None:
        self._signature, self._args, self._view, self._wanted = signature, args, view, wanted
        self.values: dict[Buffer | Var, Any] = {}
        if len(args) != len(signature.inputs):
            names = ", ".join(param.name for param in signature.inputs)
            outputs = ", ".join(output.name for output in signature.outputs)
            raise ArgumentError(
                f"{signature.function.name}: expected {len(signature.inputs)} arguments ({names}), got {len(args)}",
                f"The call allocates and returns {outputs}." if outputs else "",
            )
        for param, arg in zip(signature.inputs, args, strict=True):
            self.values[param] = self._tensor(param, arg) if isinstance(param, Buffer) else self._scalar(param, arg)
        self._solve_sizes()
        for param in signature.inputs:
            if isinstance(param, Buffer) and self.values[param] is not None:
                self._check_geometry(param, self.values[param])
        for source, target, keeps_index in signature.function.unstaged_copies:
            if source in self.values and target in self.values:
                self._check_apart(source, target, keeps_index)

    def _check_apart(self, source: Buffer, target: Buffer, keeps_index: bool) -> None:
        read, written = self.values[source], self.values[target]
        is_in_place = keeps_index and (read.ctypes.data, read.strides) == (written.ctypes.data, written.strides)
        if np.may_share_memory(read, written) and not is_in_place:
            remedy = (
                "A large copy with a step, of a packed type or by single threads is not staged. Copy through a tile."
            )
            raise self._error(target, f"memory apart from `{source.name}`'s", "an array that overlaps it", remedy)

    def allocate(self, new: Callable[..., Any] = new_like_kind) -> list[Any]:
        """The outputs and then the scratch, whose views join `values`."""
        signature = self._signature
        shapes = (tuple(self.value(extent) or 0 for extent in tensor.shape) for tensor in signature.allocated)
        made = allocate_outputs(signature, first_tensor(signature, self._args), *shapes, new=new)
        try:
            self.values.update(zip(signature.allocated, map(self._view, made), strict=True))
        except Unusable as what:
            problem = f"PyTorch is transforming this call, and gave {what} for an output"
            raise ArgumentError(f"{signature.function.name}: {problem}", "Use tilewright.torch.custom_op.") from None
        return made

    def result(self, allocated: list[Any]) -> Any:
        outputs = allocated[: len(self._signature.outputs)]
        return outputs[0] if len(outputs) == 1 else outputs

    def _error(self, param: Buffer | Var, expected: str, got: object, remedy: str = "") -> ArgumentError:
        return ArgumentError(f"{self._signature.function.name}: `{param.name}`: expected {expected}, got {got}", remedy)

    def _scalar(self, param: Var, arg: Any) -> float:
        dtype = param.dtype
        if param in self._signature.function.pointers and not isinstance(arg, Integral):
            try:
                return 0 if arg is None else int(self._view(arg).ctypes.data)
            except Unusable as what:
                raise self._error(param, f"an address, or a {self._wanted}", what) from None
        has_item = getattr(arg, "shape", None) == () and hasattr(arg, "item") and not getattr(arg, "is_meta", False)
        if has_item and is_torch(arg):
            try:
                require_memory(arg)
            except Unusable as what:
                raise self._error(param, f"a scalar of dtype {dtype}", what) from None
        number = arg.item() if has_item and not is_masked(arg) else arg
        kind: Any = Real if dtype.is_float else Integral
        if not isinstance(number, kind):
            raise self._error(param, f"a scalar of dtype {dtype}", f"a {type(arg).__name__}")
        if dtype.is_float:
            try:
                return float(build.const(float(number), dtype).value)
            except OverflowError:
                raise self._error(param, f"a scalar of dtype {dtype}", "an integer too large for any float") from None
        if not dtype.limits[0] <= int(number) <= dtype.limits[1]:
            raise self._error(param, f"a value that fits {dtype}", number)
        return int(number)

    def _tensor(self, param: Buffer, arg: object) -> Array:
        if arg is None and param in self._signature.optional:
            return None
        try:
            view = self._view(arg)
        except Unusable as what:
            raise self._error(param, f"a {param.dtype} {self._wanted}", what) from None
        is_given_as_bytes = (param.dtype is BOOL or param.is_packed) and view.dtype.name in ("int8", "uint8")
        if view.dtype != param.dtype.numpy and not is_given_as_bytes:
            remedy = "Nothing is converted: use `.astype(...)` or `.to(...)`, or declare the dtype that you have."
            raise self._error(param, f"dtype {param.dtype}", view.dtype, remedy)
        if view.ndim != len(param.shape):
            raise self._error(param, f"rank {len(param.shape)}, shape {self._show(param.shape)}", f"shape {view.shape}")
        if param in self._signature.written and not view.flags.writeable:
            raise self._error(param, "a writable array, as the kernel writes it", "a read-only one")
        return view.view(param.dtype.numpy)

    def _actual(self, entry: Entry) -> int:
        view = self.values[entry.tensor]
        return int(view.strides[entry.axis] // view.itemsize if entry.is_stride else view.shape[entry.axis])

    def _solve_sizes(self) -> None:
        for solution in self._signature.solutions:
            entry, size, rest = solution.entry, solution.size, self.value(solution.rest)
            if self.values[entry.tensor] is None or rest is None:
                continue
            assert size.limits
            value, remainder = divmod(self._actual(entry) - rest, solution.factor)
            if remainder or not size.limits[0] <= value <= size.limits[1]:
                kind = "stride" if entry.is_stride else "size"
                expected = f"{kind} {entry.expected} on axis {entry.axis}, with {size} from 0 to {size.limits[1]}"
                remedy = f'Declare it as T.dynamic("{size}", "int64").' if value > size.limits[1] else ""
                raise self._error(entry.tensor, expected, self._actual(entry), remedy)
            self.values[size] = value

    def value(self, expr: Expr) -> int | None:
        """An extent's value; None if it depends on a size that only an omitted tensor has."""
        if isinstance(expr, Const):
            return int(expr.value)
        if not all(var in self.values for var in expr.variables):
            return None
        return self.value(build.substitute(expr, {v: build.const(self.values[v], v.dtype) for v in expr.variables}))

    def _show(self, extents: Sequence[Expr]) -> str:
        def show(extent: Expr) -> str:
            value = None if isinstance(extent, Const) else self.value(extent)
            return str(extent) if value is None else f"{extent}={value}"

        return f"({', '.join(map(show, extents))}{',' * (len(extents) == 1)})"

    def _check_geometry(self, tensor: Buffer, view: Array) -> None:
        if any(self.value(extent) not in (None, size) for extent, size in zip(tensor.shape, view.shape, strict=True)):
            mentioned = {var for entry in entries(tensor) for var in entry.expected.variables}
            origins = [
                f"{s.size} is from `{s.entry.tensor.name}`" for s in self._signature.solutions if s.size in mentioned
            ]
            raise self._error(tensor, f"shape {self._show(tensor.shape)}", view.shape, "; ".join(origins))
        wanted = build.tensor_strides(tensor)
        for stride, size, actual in zip(wanted, view.shape, view.strides, strict=True):
            if view.size and size > 1 and self.value(stride) not in (None, actual / view.itemsize):
                got = tuple(
                    step / view.itemsize if step % view.itemsize else step // view.itemsize for step in view.strides
                )
                remedy = "Use np.ascontiguousarray or .contiguous(), or declare it with T.StridedTensor."
                raise self._error(tensor, f"strides {self._show(wanted)}", got, "" if tensor.strides else remedy)


def allocate_outputs(
    signature: Signature, example: object, *shapes: tuple[int, ...], new: Callable[..., Any] = new_like_kind
) -> list[Any]:
    """The outputs and the scratch, of the same kind as `example`, the first tensor argument."""
    outputs = []
    for tensor, shape in zip(signature.allocated, shapes, strict=True):
        try:
            outputs.append(new(example, shape, tensor.dtype, tensor in signature.zeroed))
        except (MemoryError, RuntimeError, ValueError) as error:
            name = signature.function.name
            raise ArgumentError(f"{name}: cannot allocate the output `{tensor.name}` with shape {shape}") from error
    return outputs


def given_tensors(signature: Signature, args: Sequence[object]) -> list[object]:
    given = zip(signature.inputs, args, strict=False)  # A wrong count is for `BoundCall` to report.
    tensors = (arg for param, arg in given if isinstance(param, Buffer) or param in signature.function.pointers)
    return [tensor for tensor in tensors if tensor is not None and not isinstance(tensor, Integral)]


def first_tensor(signature: Signature, args: Sequence[object]) -> object:
    return next(iter(given_tensors(signature, args)), None)
