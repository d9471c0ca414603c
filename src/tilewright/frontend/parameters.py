"""Parameter annotations, and the sizes that they mention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.dtypes import dtype, element_type
from tilewright.frontend.limits import MAX_RANK, MAX_SIZE
from tilewright.frontend.packed import new_buffer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, convert, describe, is_scalar
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.expressions import Buffer, Const, Expr, Var

_sizes: WeakValueDictionary[tuple[str, DType], Value] = WeakValueDictionary()


def size_symbol(name: str, kind: DType) -> Value:
    """Sizes with one name and type are one size, wherever each is made."""
    if not kind.is_integer:
        raise CompileError(f"the size `{name}` must be an integer, not {kind}")
    var = Var(name, limits=(0, min(kind.limits[1], MAX_SIZE)), serial=-1)
    symbol = Value.index(var, kind if kind.bits == 64 else INT32)
    vars(var)["symbol"] = symbol  # So that it is remembered for as long as any program uses the size.
    return _sizes.setdefault((name, kind), symbol)


def as_extents(sizes: object, role: str) -> tuple[Expr, ...]:
    """A shape or strides, from a sequence or one integer."""
    entries = sizes if isinstance(sizes, Sequence) and not isinstance(sizes, str) else (sizes,)
    if len(entries) > MAX_RANK:
        raise CompileError(f"{role} cannot have more than {MAX_RANK} axes")
    extents = tuple(Affine.of(as_index(entry, f"each entry of {role}")).expr for entry in entries)
    extents = tracer().freeze(*extents) if any(extent.loads for extent in extents) else extents
    if any(isinstance(extent, Const) and not 0 <= extent.value <= MAX_SIZE for extent in extents):
        raise CompileError(f"{role} cannot be {describe(sizes)}", "Use sizes from 0 to 2⁴⁷ - 1, or T.dynamic.")
    return extents


@dataclass(frozen=True)
class TensorType:
    """The annotation of a tensor parameter."""

    shape: tuple[Expr, ...]
    dtype: dtype
    strides: tuple[Expr, ...] | None = None


class Ref:
    """Annotates a macro's parameter: assigning to it writes the caller's variable or element."""


class Placeholder:
    """Base of the annotations that mark a run-time parameter without giving its type, as a bare `T.Tensor` does."""


class _Pointer(Placeholder):
    """`T.ptr`: a parameter that is an address. As a dtype it is int64."""

    def __repr__(self) -> str:
        return "ptr"

    def __call__(self, dtype: object = None, storage_scope: str = "global", *, is_size_var: bool = False) -> _Pointer:
        """What it points to is said by `T.make_tensor`."""
        return self


class _Handle(dtype):
    """`T.handle`: the dtype int64, which as a parameter's annotation means `T.ptr`."""

    def __call__(self, dtype: object = None, storage_scope: str = "global", *, is_size_var: bool = False) -> Any:  # type: ignore[override]
        return convert(dtype, INT64) if is_scalar(dtype) else POINTER


POINTER, HANDLE = _Pointer(), _Handle("int64")


def is_run_time_annotation(annotation: object) -> bool:
    return isinstance(annotation, TensorType | dtype | Placeholder)


def make_parameter(name: str, annotation: object) -> tuple[Buffer | Var, WholeBuffer | Value]:
    """A parameter, and what its name holds in the body."""
    if isinstance(annotation, TensorType):
        tensor = new_buffer(name, annotation.shape, annotation.dtype, "global", annotation.strides)
        return tensor.storage, tensor
    if not isinstance(annotation, str) and annotation not in (int, float, bool, POINTER):
        raise CompileError(
            f"the parameter `{name}` needs a type", "Annotate it with T.Tensor(shape, dtype), or a dtype for a scalar."
        )
    var = Var(name, element_type(annotation))
    tracer().scalars.add(var)
    if annotation is POINTER or annotation is HANDLE:
        tracer().pointers.append(var)
    return var, Value(var)


def make_parameters(name: str, annotation: object) -> tuple[list[Buffer | Var], object]:
    """Like `make_parameter`, where a dict of annotations stands for a parameter for each of its keys."""
    if not isinstance(annotation, dict):
        param, held = make_parameter(name, annotation)
        return [param], held
    if not all(isinstance(key, str) and key.isidentifier() for key in annotation):
        raise CompileError(f"the keys of `{name}` name parameters, so each must be an identifier")
    made = {key: make_parameter(key, member) for key, member in annotation.items()}
    return [param for param, _ in made.values()], {key: held for key, (_, held) in made.items()}
