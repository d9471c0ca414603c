"""Printing and checking from inside a kernel."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from tilewright.frontend.buffers import Element, Slice, WholeBuffer, indices_in
from tilewright.frontend.loops import each_element
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import as_condition, as_value_or_vector
from tilewright.ir.statements import Assert, Print


def device_assert(condition: object, msg: str = "", no_stack_info: bool = False) -> None:
    """End the launch with a `KernelError` unless the condition holds."""
    tracer().settle()
    tracer().emit(Assert(as_condition(condition), str(msg) if msg else "T.device_assert"))


def assertion(condition: object, message: object, error_kind: str = "RuntimeError") -> AbstractContextManager[None]:
    """`T.device_assert`, which may also head a `with` statement."""
    device_assert(condition, str(message))
    return nullcontext()


def print(obj: object = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Print a scalar, or each element of a buffer. What is the same for all of a block's threads is printed once."""
    words = [text for text in (msg, obj) if isinstance(text, str) and text]
    label = " ".join(words).replace("{", "{{").replace("}", "}}")
    if obj is None or isinstance(obj, str):
        return tracer().emit(Print(label, ()))
    prefix = f"{label}: " if label else ""
    if not isinstance(obj, WholeBuffer | Slice):
        tracer().settle()
        return tracer().emit(Print(prefix + "{}", (as_value_or_vector(obj).expr,)))
    with each_element(obj.box.shape, serial=True) as position:
        indices = indices_in(obj, obj.box, position)
        text = f"{prefix}{obj.name}[{', '.join('{}' for _ in indices)}] = {{}}"
        return tracer().emit(Print(text, (*indices, Element(obj.whole, indices).place().expr)))
