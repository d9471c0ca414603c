"""Checks a call's arguments in Python, and explains what is wrong. The native launcher tests the same guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

from numpy.lib.array_utils import byte_bounds

from tilewright.errors import ArgumentError
from tilewright.ir import build
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Buffer, Const, Expr, Var
from tilewright.ir.operators import Array
from tilewright.runtime.arrays import host_view, is_masked, is_torch, new_host_array, require_memory
from tilewright.runtime.views import Unusable, element_strides, overlaps_itself
from tilewright.targets.host.guards import DISJOINT, Guard, Text, extents_text, may_be_bytes
from tilewright.targets.host.signature import Signature, entries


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
        require_count(signature, args)
        for param, arg in zip(signature.inputs, args, strict=True):
            self.values[param] = self._tensor(param, arg) if isinstance(param, Buffer) else self._scalar(param, arg)
        guards = signature.guards
        scalars = (self.values[param] for param in signature.inputs if isinstance(param, Var))
        self.measured = [*scalars, *(number for tensor in guards.measures for number in self._measure(tensor))]
        """A value for each of the guards' parameters."""
        self.aliasing, self.is_irregular, *results = guards.evaluate(*self.measured)
        sizes, verdicts = results[: 2 * len(guards.sizes)], results[2 * len(guards.sizes) :]
        for (size, _), value, is_known in zip(guards.sizes, sizes[::2], sizes[1::2], strict=True):
            if is_known:
                self.values[size] = value
        if not all(verdicts):
            self.values.update(zip(guards.parameters, self.measured, strict=True))
            raise self._explain(guards.checks[verdicts.index(False)])
        if self.aliasing != DISJOINT:
            signature.admit(self.aliasing)

    def _measure(self, tensor: Buffer) -> tuple[int, ...]:
        """In the order of `Measures.variables`."""
        if (view := self.values[tensor]) is None:
            return (0,) * len(self._signature.guards.measures[tensor].variables)
        start, end = byte_bounds(view) if view.size else (0, 0)
        may_collide = tensor.strides and tensor in self._signature.written and view.size and overlaps_itself(view)
        return True, bool(start % view.itemsize or may_collide), start, end, *view.shape, *element_strides(view)

    def _explain(self, guard: Guard) -> ArgumentError:
        expected, got = map(self._fill_in, self._signature.guards.complaint(guard, self._is_known))
        return self._error(guard.tensor, expected, got, self._remedy(guard))

    def _remedy(self, guard: Guard) -> str:
        match guard:
            case Guard(kind="size", subject=Var() as size) if self.values[size] > (size.limits or INDEX.limits)[1]:
                return f'Declare it as T.dynamic("{size}", "int64").'
            case Guard(kind="shape"):
                mentioned = {var for entry in entries(guard.tensor) for var in entry.expected.variables}
                solutions = (found for found in self._signature.solutions if found.size in mentioned)
                return "; ".join(f"{found.size} is from `{found.entry.tensor.name}`" for found in solutions)
            case Guard(kind="strides") if not guard.tensor.strides:
                return "Use np.ascontiguousarray or .contiguous(), or declare it with T.StridedTensor."
            case Guard(kind="apart"):
                copies = "A large copy with a step, of a packed type or by single threads"
                return f"{copies} is not staged. Copy through a tile."
        return ""

    def allocate(self, new: Callable[..., Any] = new_host_array) -> list[Any]:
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
        is_given_as_bytes = may_be_bytes(param) and view.dtype.name in ("int8", "uint8")
        if view.dtype != param.dtype.numpy and not is_given_as_bytes:
            remedy = "Nothing is converted: use `.astype(...)` or `.to(...)`, or declare the dtype that you have."
            raise self._error(param, f"dtype {param.dtype}", view.dtype, remedy)
        if view.ndim != len(param.shape):
            shape = self._fill_in(extents_text(param.shape, self._is_known))
            raise self._error(param, f"rank {len(param.shape)}, shape {shape}", f"shape {view.shape}")
        if param in self._signature.written and not view.flags.writeable:
            raise self._error(param, "a writable array, as the kernel writes it", "a read-only one")
        if any(step % view.itemsize for size, step in zip(view.shape, view.strides, strict=True) if size > 1):
            got = tuple(
                step / view.itemsize if step % view.itemsize else step // view.itemsize for step in view.strides
            )
            raise self._error(param, "strides of whole elements", got, "Use np.ascontiguousarray.")
        return view.view(param.dtype.numpy)

    def value(self, expr: Expr) -> int | None:
        """An extent's value; None if it depends on a size that only an omitted tensor has."""
        if isinstance(expr, Const):
            return int(expr.value)
        if not self._is_known(expr):
            return None
        return self.value(build.substitute(expr, {v: build.const(self.values[v], v.dtype) for v in expr.variables}))

    def _is_known(self, expr: Expr) -> bool:
        return all(var in self.values for var in expr.variables)

    def _fill_in(self, text: Text) -> str:
        return "".join(part if isinstance(part, str) else str(self.value(part)) for part in text)


def require_count(signature: Signature, args: Sequence[object]) -> None:
    if len(args) != len(signature.inputs):
        names = ", ".join(param.name for param in signature.inputs)
        outputs = ", ".join(output.name for output in signature.outputs)
        raise ArgumentError(
            f"{signature.function.name}: expected {len(signature.inputs)} arguments ({names}), got {len(args)}",
            f"The call allocates and returns {outputs}." if outputs else "",
        )


def allocate_outputs(
    signature: Signature, example: object, *shapes: tuple[int, ...], new: Callable[..., Any] = new_host_array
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
