"""Puts the result of each PyTorch operator on the device if an operand is there, or if `device=` says so.

Functions are wrapped one by one. A `TorchFunctionMode` would slow even `x.shape`, and misses other threads and the
backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from tilewright.compat.patching import rebind, when_imported
from tilewright.compat.torch_memory import STAND_IN, is_marked, memories_in, pinned, place, real_device

Function = Callable[..., Any]
Wrapper = Callable[[Function], Function]

_NATIVE_MODULES = ("_nn", "_linalg", "_fft", "_special", "_sparse", "_nested")
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_WITHOUT_SCHEMA = {
    *"bfloat16 bool byte cdouble cfloat char double float half int long short".split(),  # noqa: SIM905
    *"dsmm hsmm nested_tensor new saddmm spmm".split(),  # noqa: SIM905
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")),
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
}

_NO_OPERANDS = (None,)
"""`has_torch_function` overlooks the modes, such as a default device, when it is given nothing."""

_library = torch.library.Library("aten", "IMPL")


def following(original: Function) -> Function:
    """`original`, with its results on the device if an operand is."""

    @functools.wraps(original)
    def call(*args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        operands = memories_in((*args, *keywords.values()) if keywords else args)
        for memory in operands:
            if is_marked(memory):
                return place(result, True, operands)
        return result

    return call


def placing(original: Function) -> Function:
    """As `following`, for a function whose `device` and `pin_memory` say where its result goes."""
    follow = following(original)

    @functools.wraps(original)
    def call(*args: Any, **keywords: Any) -> Any:
        if keywords.pop("pin_memory", False):
            return pinned(call(*args, **keywords))
        if keywords.get("device") is None:
            return follow(*args, **keywords)
        device = keywords["device"] = real_device(keywords["device"])
        result = original(*args, **keywords)
        return place(result, True, memories_in((*args, keywords.get("out")))) if device is STAND_IN else result

    return call


class Builtin(staticmethod):  # type: ignore[type-arg]
    """Replaces a built-in function. Like that one, it is not bound by a class that holds it, and is pickled by name.

    It equals the original, which PyTorch's tables of functions hold.
    """

    def __init__(self, original: Function, replacement: Function, *, has_operands: bool = True) -> None:
        @functools.wraps(original)
        def call(*args: Any, **keywords: Any) -> Any:
            # Left to PyTorch, `__torch_function__` would be given the original, and would call that.
            operands = args if args and has_operands else _NO_OPERANDS
            if type(operands[0]) in (list, tuple):
                operands = (*operands[0], *operands)
            if has_torch_function(operands):
                return handle_torch_function(self, operands, *args, **keywords)
            return replacement(*args, **keywords)

        super().__init__(call)
        self._original = original

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return self._original.__name__

    def __repr__(self) -> str:
        return repr(self._original)


def wrap_operators(constructors: dict[str, Function]) -> None:
    """`constructors` replace the functions of those names in `torch`."""
    wrappers = dict(_wrappers_by_name())
    wrapped = _wrap_functions(wrappers, constructors) + _wrap_methods(wrappers)
    when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(wrapped))
    for owner in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
        owner.__call__ = _calling_operators(owner.__call__)
    for owner in (torch.ScriptFunction, torch.ScriptMethod):
        owner.__call__ = following(owner.__call__)
    # A wrapped `__getitem__` would make Python take a tensor for a sequence, which breaks `torch.tensor([x, y])`.
    _library.impl("index.Tensor", following(_index), "BackendSelect", with_keyset=True)


def _wrap_functions(wrappers: dict[str, Wrapper], constructors: dict[str, Function]) -> list[Function]:
    functions, script = torch._C._VariableFunctions, torch.jit._builtins
    replaced: list[tuple[Function, Function]] = []
    for owner in (functions, *(getattr(torch._C, name) for name in _NATIVE_MODULES)):
        for name in wrappers.keys() & dir(owner):
            original = getattr(owner, name)
            call = constructors.get(name) or wrappers[name](original)
            builtin = Builtin(original, call, has_operands=name not in constructors)
            replaced.append((original, builtin))
            if owner is functions:
                setattr(torch._VF, name, builtin)
            if operator := script._find_builtin(original):
                script._register_builtin(builtin, operator)
    # It is the one function that goes past `torch` and `torch._VF` to the original.
    replaced.append((torch.block_diag, following(torch.block_diag)))
    rebind(replaced)
    return [replacement for _, replacement in replaced]


def _wrap_methods(wrappers: dict[str, Wrapper]) -> list[Function]:
    methods = {name: getattr(torch.Tensor, name) for name in wrappers.keys() & dir(torch.Tensor)}
    wrapped = {name: wrappers[name](method) for name, method in methods.items() if callable(method)}
    for name, method in wrapped.items():
        setattr(torch.Tensor, name, method)
    return list(wrapped.values())


def _wrappers_by_name() -> Iterator[tuple[str, Wrapper]]:
    """A wrapper for each name that may give a new tensor. Of two for one name, the later holds."""
    schemas = [
        (name, schema)
        for schema in torch._C._jit_get_all_schemas()
        if (name := schema.name.removeprefix("aten::")) != schema.name and not name.endswith("_")
        if any("Tensor" in str(result.type) for result in schema.returns)
    ]
    yield from ((name, following) for name, _ in schemas)
    yield from ((name, following) for name in _WITHOUT_SCHEMA)
    yield from ((name, placing) for name in ("asarray", "nested_tensor", "new"))
    yield from ((name, placing) for name, schema in schemas if any(arg.name == "device" for arg in schema.arguments))


def _calling_operators(original: Function) -> Function:
    """For `torch.ops`. A custom operator is given its `device` as the script wrote it."""
    follow, put = following(original), placing(original)

    def call(operator: object, /, *args: Any, **keywords: Any) -> Any:
        is_factory = "device" in keywords and str(operator).startswith("aten.")
        return (put if is_factory else follow)(operator, *args, **keywords)

    return call


def _index(keys: Any, tensor: Any, indices: list[Any]) -> Any:
    return torch.ops.aten.index.Tensor.redispatch(keys.remove(torch.DispatchKey.BackendSelect), tensor, indices)
