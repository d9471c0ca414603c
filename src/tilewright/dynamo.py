"""Marks the functions that Dynamo, the tracer of `torch.compile`, must not trace as Python. It imports no PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Marked = TypeVar("Marked", bound=Callable[..., Any])

marked_code: list[CodeType] = []
"""That of each `in_graph` function."""


def in_graph(handler: str) -> Callable[[Marked], Marked]:
    """Dynamo gives each call to this handler in `tilewright.torch.dynamo.calls`. An eager call pays nothing."""

    def mark(function: Marked) -> Marked:
        # Dynamo would look for a closure in the marked function, so the handler's name travels as the code's.
        substitute = FunctionType(_substitute.__code__.replace(co_name=handler), globals())
        vars(function)["_torchdynamo_inline"] = substitute
        marked_code.append(function.__code__)
        return function

    return mark


def _substitute(*args: object, **keywords: object) -> object:
    from tilewright.torch.dynamo.calls import handle

    return handle(args, keywords)


def outside_dynamo(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compile` breaks its graph around the function, and does not look into it."""

    disabled: list[Callable[Arguments, Result]] = []

    @wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not disabled and hasattr(sys.modules.get("torch._dynamo"), "disable"):
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return (disabled[0] if disabled else function)(*args, **keywords)

    return call
