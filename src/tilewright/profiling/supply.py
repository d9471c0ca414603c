"""Generated inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from tilewright.config import defaults
from tilewright.errors import ArgumentError, Error
from tilewright.ir import build
from tilewright.ir.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, INT8, DType
from tilewright.ir.expressions import Buffer, Expr, Var, static_shape
from tilewright.ir.operators import Array
from tilewright.runtime.arrays import as_torch, to_gpu, uses_torch
from tilewright.runtime.gpu.driver import Gpu
from tilewright.runtime.gpu.places import VENDORS, current_gpu
from tilewright.targets.host.signature import Signature

Result = TypeVar("Result")


class NoInputs(ArgumentError):
    """There are no inputs to run a kernel on, and none can be generated."""


class TensorSupplyType(Enum):
    """The values that a profiler fills its inputs with."""

    Integer = 1
    """Whole numbers from -2 to 2, or from 0 where the type has no sign."""
    Uniform = 2
    """From -1 to 1."""
    Normal = 3
    """Mean -1, deviation 1."""
    Randn = 4
    """Mean 0, deviation 1."""
    Zero = 5
    One = 6
    Auto = 7
    """`Uniform` for float16, bfloat16 and float32, and otherwise `Integer`."""


def check_supply_type(name: str, given: object) -> None:
    if not isinstance(given, TensorSupplyType):
        raise ArgumentError(f"`{name}`: expected a tw.TensorSupplyType, got {given!r}")


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Any], Any]:
    """A function that makes a tensor for one of a kernel's `params`."""
    check_supply_type("supply_type", supply_type)

    def supply(param: Any) -> Any:
        if param.is_scalar() or not all(isinstance(size, int) for size in param.shape):
            raise ArgumentError(f"cannot generate `{param.name}`, which is a scalar or has a dynamic size")
        array = generate(supply_type, tuple(param.shape), BY_NAME[param.dtype])
        vendor = defaults.target()
        if vendor in VENDORS:
            return to_gpu(array, current_gpu(vendor))
        return as_torch(array) if uses_torch() else array

    return supply


def generate_arguments(
    signature: Signature,
    kind: TensorSupplyType,
    gpu: Gpu | None,
    sizes: Mapping[str, int] | None = None,
    with_outputs: bool = False,
    as_tensors: bool | None = None,
) -> list[Any]:
    """On a GPU, or else as PyTorch's tensors if that is in use. `sizes` are the dynamic ones, by name."""
    function, named = signature.function, {str(name): size for name, size in (sizes or {}).items()}
    values: dict[Expr, Expr] = {var: build.index(named[var.name]) for var in function.sizes if var.name in named}

    def known(extents: tuple[Expr, ...]) -> tuple[int, ...] | None:
        return static_shape(tuple(build.substitute(extent, values) for extent in extents))

    def argument(param: Buffer | Var) -> Array:
        shape, strides = (
            (known(param.shape), known(build.tensor_strides(param))) if isinstance(param, Buffer) else (None, None)
        )
        if shape is None or strides is None:
            raise NoInputs(
                f"{function.name}: cannot generate `{param.name}`, which is a scalar or has a dynamic size",
                "Pass `input_tensors`, or give the sizes in `dynamic_symbolic_constraints`. "
                "When tuning, use `set_autotune_inputs` or `supply_prog`.",
            )
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        memory = generate(kind, (span,), param.dtype)
        return np.ndarray(shape, memory.dtype, memory, strides=[step * memory.itemsize for step in strides])

    arrays = list(map(argument, function.params if with_outputs else signature.inputs))
    if gpu:
        return [to_gpu(array, gpu) for array in arrays]
    return list(map(as_torch, arrays)) if (uses_torch() if as_tensors is None else as_tensors) else arrays


def kinds_for(function: object) -> list[bool]:
    """Whether to give a function tensors and not NumPy's arrays: the likelier answer, and then any other to try."""
    if defaults.wants_torch() or function is None or not uses_torch():
        return [uses_torch()]
    function = function.func if isinstance(function, partial) else function
    if inspect.isfunction(function) or inspect.ismethod(function):
        with suppress(ValueError):  # A closure's cell may be empty.
            outer = inspect.getclosurevars(function)
            modules = (x for x in (*outer.globals.values(), *outer.nonlocals.values()) if inspect.ismodule(x))
            packages = {module.__name__.partition(".")[0] for module in modules}
            return [True] if "torch" in packages else [False, True] if "numpy" in packages else [True, False]
    is_numpys = isinstance(function, np.ufunc) or getattr(function, "__module__", "") == "numpy"
    return [False] if is_numpys else [True, False]


def with_suitable_kind(function: object, attempt: Callable[[bool], Result]) -> Result:
    """`attempt` calls a user's function on one kind of array. If the function fails on that, it gets the other."""
    first, *others = kinds_for(function)
    try:
        return attempt(first)
    except Exception as error:
        if isinstance(error, Error) or not others:
            raise
        try:
            return attempt(others[0])
        except AttributeError:  # The usual sign of the wrong kind, so the first error says more.
            raise error from None


@cache
def _random() -> np.random.Generator:
    """One stream for the process: a run is repeatable, and no two inputs are alike."""
    return np.random.default_rng(0)


def seed_supply(seed: int) -> None:
    _random().bit_generator.state = np.random.default_rng(seed).bit_generator.state


def generate(kind: TensorSupplyType, shape: tuple[int, ...], dtype: DType) -> Array:
    random = _random()
    if kind is TensorSupplyType.Auto:
        kind = TensorSupplyType.Uniform if dtype in (FLOAT16, BFLOAT16, FLOAT32) else TensorSupplyType.Integer
    if dtype is INT8 and kind in (TensorSupplyType.Uniform, TensorSupplyType.Normal):
        kind = TensorSupplyType.One
    values: Array
    match kind:
        case TensorSupplyType.Integer:
            values = random.integers(*{"bool": (0, 1), "uint": (0, 2)}.get(dtype.kind, (-2, 2)), shape, endpoint=True)
        case TensorSupplyType.Uniform:
            values = random.uniform(-1, 1, shape)
        case TensorSupplyType.Normal | TensorSupplyType.Randn:
            values = random.normal(-1 if kind is TensorSupplyType.Normal else 0, 1, shape)
        case _:
            values = np.full(shape, int(kind is TensorSupplyType.One))
    return values.astype(np.int64 if dtype.is_integer else values.dtype).astype(dtype.numpy)
