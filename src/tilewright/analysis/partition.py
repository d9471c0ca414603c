"""Whether each block of a launch has a part of an array to itself, under all of the array's names and shapes.

The proof is that of `ownership`, tried in several ways. The elements can be numbered as in any of the shapes. The
loops around all of the accesses can be swept into boxes, or be followed one iteration at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.accesses import access
from tilewright.analysis.facts import Facts
from tilewright.analysis.ownership import owns_boxes
from tilewright.analysis.simplify import factors_of, simplify, simplify_block, split_multiples
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX, DType
from tilewright.ir.effects import buffers_written, regions_touched
from tilewright.ir.expressions import Apply, Buffer, Cast, Expr, Load, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks, bound_variables, substitute, walk

Shape = tuple[Expr, ...]


@dataclass(frozen=True)
class _Element:
    """One that an access touches. `facts` hold there, and `levels` in each block around it, outermost first."""

    point: s.Region
    facts: Facts
    levels: tuple[Facts, ...]


def blocks_are_apart(launch: s.Launch, array: Buffer, facts: Facts) -> bool:
    """Whether no two blocks touch the same element of an array or of its views. `facts` hold outside the launch."""
    names = (box.buffer for stmt in walk(launch.body) for box in regions_touched(stmt) if box.buffer.memory is array)
    is_not_empty = build.all_of(dict.fromkeys(build.less(0, size) for name in names for size in name.shape))
    facts = facts.counting(launch.counters).assuming(is_not_empty)
    body, runs = _with_closed_forms(launch, facts)
    facts = facts.counting(runs.items())
    body = simplify_block(body, facts)
    elements = list(_elements(body, array, (facts,)))
    if any(element.point.buffer.dtype.bytes != array.dtype.bytes for element in elements):
        return False
    positions = {var for element in elements for var in element.facts.extents if var not in facts.extents}
    inner = {launch.thread, *runs, *bound_variables(body), *positions}
    common = [same[0] for same in zip(*(x.levels for x in elements), strict=False) if len(set(same)) == 1]

    def holds(points: list[s.Region], level: Facts, followed: set[Var]) -> bool:
        pairs = zip(points, elements, strict=True)
        boxes = [access(point, element.facts, inner - followed) for point, element in pairs]
        return owns_boxes(boxes, launch.vars, level, inner)

    for shape in dict.fromkeys(_shapes(elements, inner.union(launch.vars))):
        points = [replace(x.point, buffer=replace(array, shape=shape), origin=_indices(x, shape)) for x in elements]
        for level in common:
            counters = inner.intersection(level.extents)
            if any(holds(points, level, followed) for followed in (counters - runs.keys(), counters | {launch.thread})):
                return True
    return not elements


def _elements(block: s.Block, array: Buffer, levels: tuple[Facts, ...]) -> Iterator[_Element]:
    for stmt in block:
        for region in (region for region in regions_touched(stmt) if region.buffer.memory is array):
            position = [Var("position") for _ in region.shape]
            point = s.Region(region.buffer, region.indices(position))
            # What lies outside the buffer is not touched.
            facts = levels[-1].counting(zip(position, region.shape, strict=True)).assuming(point.in_range())
            yield _Element(point, facts, levels)
        for inner in blocks(stmt):
            yield from _elements(inner, array, (*levels, levels[-1].inside(stmt, inner)))


def _shapes(elements: Sequence[_Element], inner: set[Var]) -> Iterator[Shape]:
    """Those that the array is given, and for a flat one, rows as long as each run-time stride in its indices."""
    yield from (element.point.buffer.shape for element in elements)
    for point in (element.point for element in elements if len(element.point.origin) == 1):
        for factors in map(factors_of, Affine.of(point.origin[0]).terms):
            strides = (x for x in factors if len(factors) > 1 and not x.loads and inner.isdisjoint(x.variables))
            yield from ((build.ceildiv(point.buffer.shape[0], stride), stride) for stride in strides)


def _indices(element: _Element, shape: Shape) -> tuple[Expr, ...]:
    """Where an element is in a row-major array of another shape."""
    point, facts = element.point, element.facts
    if point.buffer.shape == shape:
        return point.origin
    flat: Expr = build.ZERO
    for index, size in zip(point.origin, point.buffer.shape, strict=True):
        flat = simplify(build.add(build.mul(flat, size), index), facts)
    rest, digits = Affine.of(flat), list[Expr]()
    for size in shape[:0:-1]:
        rest, digit = split_multiples(rest, size)
        digits.insert(0, digit.expr)
    if shape and all(map(facts.proves_in_range, (rest.expr, *digits), shape)):
        return rest.expr, *digits
    digits = []
    for size in shape[:0:-1]:
        digits.insert(0, simplify(build.floormod(flat, size), facts))
        flat = simplify(build.floordiv(flat, size), facts)
    return (flat, *digits) if shape else ()


def _with_closed_forms(launch: s.Launch, facts: Facts) -> tuple[s.Block, dict[Var, Expr]]:
    """After `i = start; while i < stop: ...; i += step`, each value of i is `start + run * step` for some `run`.

    Gives the body with such forms in place of the variables, and how many values each `run` has.
    """
    body, runs, inner = launch.body, dict[Var, Expr](), bound_variables([launch])
    for position in range(len(body)):
        match body[position]:
            case s.While(condition=Apply(op=Op.LT, args=(tested, stop))) as loop if tested.dtype.kind == "int":
                counter = tested.value if isinstance(tested, Cast) and tested.dtype is INDEX else tested
            case _:
                continue
        if not isinstance(counter, Load) or counter.buffer.space != "var" or counter.dtype.kind != "int":
            continue
        before = [stmt for stmt in body[:position] if counter.buffer in buffers_written([stmt])]
        after = [stmt for stmt in walk(body[position:]) if any(box.buffer is counter.buffer for box in stmt.writes)]
        match before[-1:] + after:
            case [s.Store(value=first), s.Store(value=Apply(op=Op.ADD, args=(old, more)))] if before and old is counter:
                start, step, stop = (simplify(build.cast(part, INDEX), facts) for part in (first, more, stop))
            case _:
                continue
        is_steady = not (start.loads or step.loads or step.variables & inner) and after[0] in loop.body
        if is_steady and (found := _stepping(start, step, stop, counter.dtype, facts)):
            run = Var("run")
            base, runs[run] = found
            form = build.cast(build.add(base, build.mul(run, step)), counter.dtype)
            body = s.Block([*body[:position], *substitute(body[position:], {counter: form})])
    return body, runs


def _stepping(start: Expr, step: Expr, stop: Expr, dtype: DType, facts: Facts) -> tuple[Expr, Expr] | None:
    """The least value that a counter can have, and how many values, a step apart, it can have."""
    (lowest, highest), stride = dtype.limits, static_value(step) or 0
    if min(facts.interval(start)[0], facts.interval(step)[0]) < 0:
        return None
    if (most := facts.interval(stop)[1] + facts.interval(step)[1]) <= highest:
        return start, build.add(build.floordiv(most, step), 1)
    if stride.bit_count() == 1 and dtype.bits <= 32:  # Wrapping keeps the remainder.
        return build.add(build.floormod(start, step), lowest), build.index((highest + 1 - lowest) // stride)
    return None
