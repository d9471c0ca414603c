"""Atomic accesses. An update is relaxed, and a load or store sequentially consistent, by default."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, get_args

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, WholeBuffer, as_place, indices_in
from tilewright.frontend.loops import current_grid, each_element
from tilewright.frontend.names import snapshot
from tilewright.frontend.operands import Operand, is_per_thread, paired, point, region, squeezed
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, binary, convert, select
from tilewright.frontend.vectors import lanes_of, vector, vector_type
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, INT32
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic, MemoryOrder

_ORDERS: dict[object, MemoryOrder] = {**{name: name for name in get_args(MemoryOrder)}, "consume": "acquire"}


def _order(name: str, memory_order: object, default: MemoryOrder) -> MemoryOrder:
    if memory_order is not None and memory_order not in list(_ORDERS):
        raise CompileError(f"{name}: `memory_order` is one of {', '.join(map(str, _ORDERS))}, not {memory_order!r}")
    return _ORDERS.get(memory_order, default)


def _one(
    op: Op | Literal["load", "store"],
    whole: WholeBuffer,
    indices: tuple[Expr, ...],
    value: object,
    wanted: bool,
    order: MemoryOrder = "relaxed",
    expected: object = None,
) -> Any:
    whole, indices = whole.resolved(indices)
    buffer = whole.storage
    is_senseless = (buffer.dtype is BOOL and isinstance(op, Op)) or (
        buffer.dtype.is_float and op in (Op.AND, Op.OR, Op.XOR)
    )
    if buffer.space == "var" or whole.dtype.is_packed or is_senseless:
        raise CompileError(f"an atomic {op} cannot be made on {buffer.name}, a {buffer.space} {whole.dtype}")
    if buffer.is_private:
        before = _plainly(op, Element(whole, indices), value, expected)
        return before if wanted else None
    indices, old = tracer().freeze(*indices), tracer().unnamed(Var("old", buffer.dtype)) if wanted else None
    tracer().settle()
    compared = None if expected is None else convert(expected, buffer.dtype).expr
    tracer().emit(Atomic(op, buffer, indices, convert(value, buffer.dtype).expr, old, order, compared))
    return old and Value(old)


def _plainly(op: Op | Literal["load", "store"], element: Element, value: object, expected: object) -> Value:
    """No other thread can reach a local array."""
    before: Value = snapshot(element)
    if expected is not None:
        value = select(before == element.dtype(expected), element.dtype(value), before)
    if op != "load":
        element.store(value if op == "store" else binary(op, before, element.dtype(value)))
    return before


def atomic_update(op: Op, dst: Operand, value: object, memory_order: object, return_prev: bool) -> Any:
    name, from_array = f"T.atomic_{op}", isinstance(value, WholeBuffer | Slice)
    dst, order = as_place(dst), _order(name, memory_order, "relaxed")
    if return_prev or not (from_array or isinstance(dst, WholeBuffer | Slice)):
        element = point(name, dst)
        return _one(op, element.whole, element.origin, value, return_prev, order)
    target = squeezed(region(name, dst, takes_steps=True))
    # `resolve_threads` settles whether the block makes it once, or each thread does.
    elements = partial(each_element, serial=is_per_thread(dst) or tracer().inside("parallel"), copies=True)
    if isinstance(value, WholeBuffer | Slice | Element) and (
        from_array or len(value.whole.shape) >= len(target.shape) > 0
    ):
        source, target = paired(name, value, dst, target_rules=True)
        with elements(target.shape) as position:
            element = Element(value.whole, indices_in(value, source, position))
            return _one(op, dst.whole, indices_in(dst, target, position), element, False, order)
    value = snapshot(value)  # An element of a tile is a scalar here, and the loop reads no tile.
    with elements(target.shape) as position:
        return _one(op, dst.whole, indices_in(dst, target, position), value, False, order)


def atomic_add(
    dst: Operand,
    value: object,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: object = None,
) -> Any:
    """Add to an element, giving its old value if asked, or elementwise to a region.

    Outside `T.Parallel`, every thread makes an update of `x[i]`. One of a whole buffer or a slice is made once if its
    operands are the same for all threads, and by each thread otherwise. Where control depends on the thread, each one
    that gets there makes it, unless `value` is a fragment or a shared tile.
    """
    return atomic_update(Op.ADD, dst, value, memory_order, return_prev)


def atomic_max(
    dst: Operand, value: object, memory_order: str | None = None, return_prev: bool = False, annotations: object = None
) -> Any:
    """As `atomic_add`, with the maximum."""
    return atomic_update(Op.MAX, dst, value, memory_order, return_prev)


def atomic_min(
    dst: Operand, value: object, memory_order: str | None = None, return_prev: bool = False, annotations: object = None
) -> Any:
    """As `atomic_add`, with the minimum."""
    return atomic_update(Op.MIN, dst, value, memory_order, return_prev)


def atomic_or(dst: Operand, value: object, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, with the bitwise or of integers."""
    return atomic_update(Op.OR, dst, value, memory_order, return_prev)


def atomic_load(src: Element, memory_order: str = "seq_cst") -> Any:
    """One element's value, read indivisibly."""
    element = point("T.atomic_load", src)
    return _one("load", element.whole, element.origin, 0, True, _order("T.atomic_load", memory_order, "seq_cst"))


def atomic_store(dst: Element, src: object, memory_order: str = "seq_cst") -> None:
    """Set one element indivisibly."""
    element = point("T.atomic_store", dst)
    _one("store", element.whole, element.origin, src, False, _order("T.atomic_store", memory_order, "seq_cst"))


def exchange(place: Element, value: object) -> Any:
    """Set one element, and give its old value."""
    return _one("store", place.whole, place.origin, value, True)


def compare_and_swap(place: Element, expected: object, value: object) -> Any:
    """As `exchange`, but an element that differs from `expected` stays."""
    if not place.storage.dtype.is_integer or place.storage.dtype.bits < 32:
        raise CompileError(f"atomicCAS takes 32- and 64-bit integers, not {place.dtype}", "Use T.view for other bits.")
    return _one("store", place.whole, place.origin, value, True, expected=expected)


def fence() -> None:
    """Let this launch's flags and counters order its other accesses."""
    tracer().annotations.fenced.add(current_grid().thread)


def _run_from(name: str, operand: Operand, length: int) -> list[Element]:
    """Consecutive elements along the last axis, from a point or the start of a slice."""
    start = region(name, operand)
    if not start.origin:
        raise CompileError(f"{name} takes {length} consecutive elements, and `{start.buffer.name}` is one scalar")
    places = ((*start.origin[:-1], build.add(start.origin[-1], offset)) for offset in range(length))
    return [Element(as_place(operand).whole, indices) for indices in places]


def _add_several(length: int, dst: Operand, value: Any, return_prev: bool) -> Any:
    name = f"T.atomic_addx{length}"
    targets = [target.place() for target in _run_from(name, dst, length)]
    is_vector = not isinstance(value, Slice) and vector_type(value)
    values = lanes_of(value, length) if is_vector else _run_from(name, value, length)
    olds = [_one(Op.ADD, to.whole, to.origin, part, return_prev) for to, part in zip(targets, values, strict=True)]
    return vector(olds, dst.dtype) if return_prev else None


def atomic_addx2(dst: Operand, value: Any, return_prev: bool = False) -> Any:
    """Add two consecutive elements, each atomically. The old values come as a vector."""
    return _add_several(2, dst, value, return_prev)


def atomic_addx4(dst: Operand, value: Any, return_prev: bool = False) -> Any:
    """Add four consecutive elements, each atomically. The old values come as a vector."""
    return _add_several(4, dst, value, return_prev)


def dp4a(A: Operand, B: Operand, C: Operand) -> None:
    """Add the dot product of four consecutive pairs of 8-bit integers to the element `C`."""
    pairs = zip(_run_from("T.dp4a", A, 4), _run_from("T.dp4a", B, 4), strict=True)
    total = C if isinstance(C, Element) else _run_from("T.dp4a", C, 1)[0]
    total.store(sum((convert(a, INT32) * convert(b, INT32) for a, b in pairs), total))
