"""Evaluates expressions and memory accesses for several iterations of a loop at once, one in each lane.

A value that is the same in every lane stays a scalar. An address that grows by one element a lane is one vector
access, one in a short pattern is a wide access and a permute, and any other is a gather.
A bounds check is emitted only where the facts do not prove it, and becomes a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tilewright.analysis.divisibility import divisor
from tilewright.analysis.facts import Facts, Interval
from tilewright.analysis.simplify import fit_int32, narrowed, simplify
from tilewright.analysis.uniformity import depends_on
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX, INT32, UINT32, UINT64, DType
from tilewright.ir.elementwise import contracted
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Var, static_value
from tilewright.ir.operators import COMPARISONS, Op
from tilewright.ir.statements import Region
from tilewright.targets.cpu import layout, memory
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.narrow import emit_idiom
from tilewright.targets.cpu.patterns import WIDEST_STRIDE, Pattern, is_uniform, lane_patterns, lane_step, tabulated
from tilewright.targets.cpu.permutes import interleaved, load_field, load_pattern
from tilewright.targets.cpu.polling import Fuel
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Code, Label, Loop, Variable
from tilewright.targets.llvm.expressions import Evaluator
from tilewright.targets.llvm.values import Val

_PREFETCH_BYTES, _PREFETCH_ROWS = 4096, 16  # How far ahead, whichever is nearer.


@dataclass(frozen=True)
class Lanes:
    """`var` is `values[var] + lane`, in the lanes that `mask` has on. `varying` are the names that differ by lane."""

    var: Var
    count: int
    mask: Val | None = None
    varying: set[Var | Buffer] = field(default_factory=set)
    ranges: dict[Expr, Expr] = field(default_factory=dict)
    """For each integer that the loop names, a variable with its limits."""


class LaneLoop(NamedTuple):
    """A loop that lanes leave at different times. They are `alive` until they do, and `running` until they jump."""

    alive: Variable
    running: Variable


@dataclass(frozen=True)
class Scope:
    """Everything needed to emit code at one point of a function. The dictionaries are shared between its scopes."""

    code: Code
    fuel: Fuel
    isa: InstructionSet
    facts: Facts
    values: dict[Var, Val]
    addresses: dict[Buffer, Val]
    fast_math: bool
    variables: dict[Buffer, Variable] = field(default_factory=dict)
    lanes: Lanes | None = None
    loop: Loop | LaneLoop | None = None
    exit: Label | None = None
    """The block of code to which a role jumps when it returns."""
    is_concurrent: bool = True
    """Whether other blocks may be running."""
    row: Var | None = None
    """The loop variable around the vector loop, where a `Parallel` has one."""
    known: dict[Expr, Val] = field(default_factory=dict)
    """Scalars that read no memory and have been computed on every path to here."""

    def __call__(self, expr: Expr) -> Val:
        return LaneEvaluator(self)(expr)

    def nested(self, **changes: Any) -> Scope:
        """The scope for code that may not run, or may run many times."""
        return replace(self, known=dict(self.known), **changes)

    def counting(self, var: Var, extent: Expr) -> Scope:
        return self.nested(facts=self.facts.counting([(var, extent)]))

    def address(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Val:
        return self.addresses[buffer.memory].offset(
            self(layout.element_offset(buffer, indices)), layout.storage_type(buffer)
        )

    def lanes_for(self, extent: Expr) -> int:
        """A full vector, or for a short loop the least power of two that covers it."""
        return min(self.isa.lanes, 1 << max(self.facts.interval(extent)[1] - 1, 1).bit_length())

    def vectors(
        self, var: Var, extent: Expr, at_once: int = 1, steps: int = 1, *, is_cheap: bool = False
    ) -> Iterator[Scope]:
        """Emit a loop over whole vectors and then a masked tail. Each scope yielded needs the body emitted in it.

        Where masks are slow, the tail of a body that `is_cheap` is a few ever narrower vectors instead.
        """
        code, inner, count, size = self.code, self.counting(var, extent), self.lanes_for(extent) * at_once, self(extent)
        whole = size.max(0) & -count
        if static_value(extent) == count:
            self.values[var] = code.const(0, INDEX)
            yield inner.nested(lanes=Lanes(var, count))
        elif (most := self.facts.interval(extent)[1]) >= count:
            with self.fuel.counted(whole, most, steps, count) as (self.values[var], _):
                yield inner.nested(lanes=Lanes(var, count))
        if is_cheap and not self.isa.has_masks and (length := static_value(extent)):
            for width in (1 << bit for bit in reversed(range(count.bit_length() - 1)) if length >> bit & 1):
                self.values[var] = code.const(length & -2 * width, INDEX)
                yield inner.nested(lanes=Lanes(var, width) if width > 1 else None)
        elif divisor(extent) % count:
            with code.when(whole < size):
                self.values[var] = whole
                yield inner.nested(lanes=Lanes(var, count, code.vector(range(count), INT32) < (size - whole).to(INT32)))


class LaneEvaluator(Evaluator):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.code, scope.values)
        self.scope, self.facts, self.lanes = scope, scope.facts, scope.lanes
        self.first_lane = self if scope.lanes is None else LaneEvaluator(replace(scope, lanes=None))

    def varies(self, expr: Expr) -> bool:
        lanes = self.lanes
        return lanes is not None and (not is_uniform(expr, lanes.var, lanes.count) or depends_on(expr, lanes.varying))

    def lane_step(self, index: Expr) -> int | None:
        """The constant difference between one lane's value and the next, if there is one."""
        if self.lanes is None:
            return 0
        is_from_data = any(depends_on(atom, self.lanes.varying) for atom in Affine.of(index).terms)
        return None if is_from_data else lane_step(index, self.lanes.var, self.lanes.count)

    @property
    def _most_iterations(self) -> int:
        assert self.lanes is not None
        return self.facts.interval(self.facts.extents[self.lanes.var])[1]

    def emit(self, expr: Expr) -> Val:
        if self.lanes is None:
            if expr.loads:
                return self._contracted(expr)
            if expr not in self.scope.known:
                self.scope.known[expr] = self._scalar(expr)
            return self.scope.known[expr]
        if not self.varies(expr):
            return self.first_lane(expr)
        # Vectors of 64-bit indices fill two registers and lack many instructions, so they are avoided where possible.
        match expr:
            case self.lanes.var | Cast(value=self.lanes.var) if expr.dtype in (INDEX, INT32):
                first = self.values[self.lanes.var].to(expr.dtype)
                return first + self.code.vector(range(self.lanes.count), expr.dtype)
            case Cast(value=wide) if wide.dtype is INDEX and (expr.dtype.bits <= 32 or expr.dtype.is_float):
                fits = fit_int32([wide], self.facts) or expr.dtype.is_integer
                if fits and (narrow := narrowed(wide, self.facts)) is not expr:
                    return conversions.convert(self(narrow), INT32, expr.dtype)
            case Apply(args=(a, b)) if expr.op in COMPARISONS and a.dtype is INDEX:
                if fit_int32(expr.args, self.facts):
                    return self(build.apply(expr.op, narrowed(a, self.facts), narrowed(b, self.facts)))
                if (mask := self._linear_comparison(expr.op, a, b)) is not None:
                    return mask
        idiom = emit_idiom(expr, self)
        return self._contracted(expr) if idiom is None else idiom

    def interval(self, expr: Expr) -> Interval:
        return self.facts.interval(build.substitute(expr, self.lanes.ranges) if self.lanes else expr)

    def _contracted(self, expr: Expr) -> Val:
        return super().emit(contracted(expr) if self.scope.fast_math else expr)

    def _scalar(self, expr: Expr) -> Val:
        if not (isinstance(expr, Apply) and expr.op in (Op.FLOORDIV, Op.FLOORMOD) and expr.dtype in (INDEX, INT32)):
            return self._contracted(expr)
        # LLVM's strength reduction would divide by a variable again in each trip of a loop that the result addresses.
        return self._divided(expr) if isinstance(expr.args[1], Const) else self._divided(expr).opaque()

    def _divided(self, expr: Apply) -> Val:
        """A division is much shorter where nothing is negative, and shorter still in 32 bits."""
        if expr.dtype is INDEX:
            (lowest, highest), (least, most) = map(self.facts.interval, expr.args)
            if lowest >= 0 and least > 0:
                a, b = (self(arg).to(UINT32 if max(highest, most) < 1 << 32 else UINT64) for arg in expr.args)
                return (a // b if expr.op is Op.FLOORDIV else a % b).to(INDEX)
        return self._contracted(expr)

    def _linear_comparison(self, op: Op, a: Expr, b: Expr) -> Val | None:
        gap = (Affine.of(b) - Affine.of(a)).expr
        step = self.lane_step(gap)
        if op not in (Op.LT, Op.LE) or step not in (1, -1) or not all(map(self.facts.is_exact, (a, b, gap))):
            return None
        assert self.lanes is not None
        gaps = self._near_zero(self.first_lane(gap)) + self.code.vector(range(0, step * self.lanes.count, step), INT32)
        return gaps > 0 if op is Op.LT else gaps >= 0

    @staticmethod
    def _near_zero(index: Val) -> Val:
        """An index as 32 bits, still on the same side of every lane number."""
        return index.max(-1024).min(1024).to(INT32)

    def in_range(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Val | None:
        """The checks that are not proved, or None if all are."""
        checks = []
        for index, size in zip(indices, buffer.shape, strict=True):
            if self.facts.proves_in_range(index, size) or self._is_tabulated_within(index, size):
                continue
            if self.lanes and self.lane_step(index) == 1:
                first, lane = self.first_lane(index), self.code.vector(range(self.lanes.count), INT32)
                checks.append((lane >= self._near_zero(-first)) & (lane < self._near_zero(self(size) - first)))
            elif self.varies(index) and fit_int32((index, size), self.facts):
                narrow = self(narrowed(index, self.facts))
                checks.append((narrow >= 0) & (narrow < self(size).to(INT32)))
            else:
                checks.append(self(index).to(UINT64) < self(size).to(UINT64))
        return _conjunction(*checks)

    def _is_tabulated_within(self, index: Expr, size: Expr) -> bool:
        values = tabulated(index, self.lanes.var, self._most_iterations) if self.lanes else None
        return values is not None and bool(values.min() >= 0 and values.max() < self.facts.interval(size)[0])

    def place(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Val, int]:
        """The address of an access, and how many lanes it spans."""
        base, element = self.scope.addresses[buffer.memory], layout.storage_type(buffer)
        offset = layout.element_offset(buffer, indices)
        if self.lanes is None or not any(map(self.varies, indices)):
            return base.offset(self.first_lane(offset), element), 1
        if self.is_contiguous(buffer, indices):
            address = base.offset(self.first_lane(offset), element)
            self._prefetch_later_row(buffer, indices, address)
            return address, self.lanes.count
        form = Affine.of(simplify(offset, Facts()))
        spread = Affine({atom: factor for atom, factor in form.terms.items() if self.varies(atom)}).expr
        base = base.offset(self.first_lane((form - Affine.of(spread)).expr), element)
        spread = narrowed(spread, self.facts) if fit_int32([spread], self.facts) else spread
        return base.offset(self(spread).splat(self.lanes.count), element), self.lanes.count

    def _prefetch_in_stream(self, buffer: Buffer, indices: tuple[Expr, ...], address: Val, parts: int) -> None:
        """A row has `parts` vectors. Each asks for a different row, so only one row in that many need ask."""
        if Affine.of(indices[-2]).constant % parts == 0:
            spread = self.first_lane(build.mul(indices[-1], parts - 1))
            address.offset(spread, buffer.dtype).offset(_PREFETCH_BYTES // 4).prefetch()

    def _prefetch_later_row(self, buffer: Buffer, indices: tuple[Expr, ...], address: Val) -> None:
        """A tile's rows are short pieces of a tensor's, and each ends before the hardware has seen a stream in it.

        A tensor whose rows fit a line is one stream, but a loop's body takes several of them, out of order.
        """
        assert self.lanes is not None
        if buffer.space == "global" and buffer.shape[1:] and (width := static_value(buffer.shape[-1])):
            if width * buffer.dtype.bytes <= layout.CACHE_LINE:
                return self._prefetch_in_stream(buffer, indices, address, max(width // self.lanes.count, 1))
        row, length = self.scope.row, self.facts.extents[self.lanes.var]
        row_bytes = max(1, self.facts.interval(length)[1]) * buffer.dtype.bytes
        if buffer.space != "global" or row is None or row_bytes >= _PREFETCH_BYTES or length is buffer.shape[-1]:
            return None
        steps = [Affine.of(index).step(row) for index in indices]
        if any(steps) and None not in steps:
            rows = min(_PREFETCH_ROWS, _PREFETCH_BYTES // row_bytes)
            distance = layout.element_offset(buffer, [build.index((step or 0) * rows) for step in steps])
            address.offset(self.first_lane(distance), buffer.dtype).prefetch()
        return None

    def is_contiguous(self, buffer: Buffer, indices: tuple[Expr, ...]) -> bool:
        assert self.lanes is not None
        moving = [
            (self.lane_step(index), stride)
            for index, stride in zip(indices, layout.strides(buffer), strict=True)
            if self.varies(index)
        ]
        if panel := layout.panel_width(buffer):  # No vector may straddle two panels.
            start = Affine.of(indices[-1]) - Affine.of(self.lanes.var)
            if (
                panel % self.lanes.count
                or divisor(start.expr) % self.lanes.count
                or layout.interleaved_rows(buffer) > 1
            ):
                return False
        return moving == [(1, build.ONE)]

    def mask(self, in_range: Val | None, lanes: int) -> Val | None:
        return _conjunction(in_range, self.lanes.mask) if self.lanes and lanes > 1 else in_range

    def load(self, load: Load) -> Val:
        buffer, element = load.buffer, layout.storage_type(load.buffer)
        if buffer.space == "var":
            return self.scope.variables[buffer].get()
        in_range, stored = self.in_range(buffer, load.indices), conversions.stored_type(element)

        def plain() -> Val:
            address, lanes = self.place(buffer, load.indices)
            return memory.load(self.scope.isa, address, stored, lanes, self.mask(in_range, lanes))

        patterns = self.patterns(Region.of(load))
        raw = self._if_whole(in_range, lambda: self._permuted(load, patterns), plain, stored) if patterns else plain()
        value = conversions.from_stored(raw, element)
        if in_range is not None and buffer.safe_value:
            return self.code.select(in_range, value, self(buffer.safe_value))
        return value

    def patterns(self, element: Region) -> Sequence[Pattern] | None:
        lanes, indices = self.lanes, element.origin
        if lanes is None or not any(map(self.varies, indices)) or self.is_contiguous(element.buffer, indices):
            return None
        is_from_data = any(depends_on(index, lanes.varying) for index in indices)
        return None if is_from_data else lane_patterns(element, lanes.var, lanes.count, self._most_iterations)

    def _if_whole(
        self, in_range: Val | None, whole: Callable[[], Val], partial: Callable[[], Val], dtype: DType
    ) -> Val:
        assert self.lanes is not None
        mask = self.mask(in_range, self.lanes.count)
        return whole() if mask is None else self._either(mask.all(), whole, partial, dtype)

    def _either(self, condition: Val, then: Callable[[], Val], otherwise: Callable[[], Val], dtype: DType) -> Val:
        """What a side computes is forgotten after it."""
        assert self.lanes is not None
        result, memos = self.code.variable(self.code.const(0, dtype, self.lanes.count)), self._memos()
        with self.code.either(condition, likely=True) as arms:
            for arm, emit in zip(arms, (then, otherwise), strict=True):
                sizes = list(map(len, memos))
                with arm:
                    result.set(emit())
                for memo, size in zip(memos, sizes, strict=True):
                    while len(memo) > size:
                        memo.popitem()
        return result.get()

    def _memos(self) -> list[dict[Expr, Val]]:
        return [self._known, self.first_lane._known, self.scope.known]

    def window(self, load: Load) -> Val:
        """The address of the first lane's element, where the others' lie near it."""
        first = replace(self.scope, lanes=None).address(load.buffer, load.indices)
        if load.buffer.space == "global" and self.scope.row:  # A tile has more rows than the hardware follows streams.
            first.offset(2 * layout.CACHE_LINE).prefetch()
        return first

    def _permuted(self, load: Load, patterns: Sequence[Pattern]) -> Val:
        assert self.lanes is not None
        buffer, count, dtype, first = (
            load.buffer,
            self.lanes.count,
            conversions.stored_type(load.dtype),
            self.window(load),
        )
        if record := self._whole_record(Region.of(load)):
            start, fields, field = record
            return load_field(replace(self.scope, lanes=None).address(buffer, start), dtype, count, fields, field)
        usual, *others = (partial(load_pattern, first, dtype, pattern) for pattern in dict.fromkeys(patterns))
        if not others:
            return usual()
        number = self.values[self.lanes.var].to(UINT64) // count % len(patterns)
        usual_ones = sum((pattern == patterns[0]) << n for n, pattern in enumerate(patterns))
        return self._either((self.code.const(usual_ones, UINT64) >> number & 1).ne(0), usual, others[0], dtype)

    def record_size(self, element: Region) -> int | None:
        """The lanes' stride, if it is short and one axis makes it: `x[2 * i + 1]`, or `x[i, 1]` of two columns."""
        moving = [axis for axis, index in enumerate(element.origin) if self.varies(index)]
        if len(moving) != 1 or isinstance(element.buffer, layout.PackedTile):
            return None
        stride = static_value(layout.strides(element.buffer)[moving[0]]) or 0
        step = (self.lane_step(element.origin[moving[0]]) or 0) * stride
        return step if 1 < step <= WIDEST_STRIDE else None

    def _whole_record(self, element: Region) -> tuple[tuple[Expr, ...], int, int] | None:
        """Where an element's record starts, its fields and the element's number, if all of it is surely there."""
        if not (fields := self.record_size(element)):
            return None
        buffer, (*leading, last) = element.buffer, element.origin
        field = Affine.of(last).constant % fields
        start = simplify(build.sub(last, field), Facts())
        is_within = all(self.facts.proves_in_range(build.add(start, n), buffer.shape[-1]) for n in (0, fields - 1))
        return ((*leading, start), fields, field) if is_within and layout.strides(buffer)[-1] is build.ONE else None

    def store_records(self, fields: Sequence[tuple[Region, Val]]) -> None:
        """The fields are in order, and fill their records."""
        assert self.lanes is not None
        count, first = self.lanes.count, fields[0][0]
        mask = self.mask(_conjunction(*(self.in_range(place.buffer, place.origin) for place, _ in fields)), count)
        records = interleaved([conversions.to_stored(value, first.buffer.dtype).splat(count) for _, value in fields])
        address = replace(self.scope, lanes=None).address(first.buffer, first.origin)
        if mask is None:
            return self.code.store(records, address)
        with self.code.either(mask.all(), likely=True) as (whole, in_part):
            with whole:
                self.code.store(records, address)
            with in_part:
                evaluator = LaneEvaluator(self.scope.nested())
                for place, value in fields:
                    evaluator.store(place, value)
        return None

    def store(self, place: Region, value: Val) -> None:
        buffer, indices = place.buffer, place.origin
        if buffer.space == "var":
            variable, mask = self.scope.variables[buffer], self.lanes.mask if self.lanes else None
            return variable.set(value if mask is None else self.code.select(mask, value, variable.get()))
        (address, lanes), element = self.place(buffer, indices), layout.storage_type(buffer)
        if lanes < value.lanes:  # Every lane writes one place; of those that are on, the last wins.
            address, lanes = address.offset(self.code.const(0, INT32, value.lanes)), value.lanes
        if element is not buffer.dtype:
            value = conversions.convert(value, buffer.dtype, element)
        raw = conversions.to_stored(value, element).splat(lanes)
        mask = self.mask(self.in_range(buffer, indices), lanes)
        if mask is None and (wanted := self.streams(place)) is not build.FALSE:
            return memory.stream(self(wanted), address, raw)
        return memory.store(self.scope.isa, address, raw, mask)

    def streams(self, place: Region) -> Expr:
        """The condition on which a store of whole vectors is non-temporal."""
        if not (self.lanes and place.cache and self.is_contiguous(place.buffer, place.origin)):
            return build.FALSE
        size, length = place.buffer.dtype.bytes, self.facts.extents[self.lanes.var]
        is_long = self.facts.interval(length)[1] * size >= memory.SHORTEST_RUN or length is place.buffer.shape[-1]
        is_possible = self.lanes.count * size >= memory.ALIGNMENT and (is_long or not place.cache.is_automatic)
        return memory.wants_streaming(place, self.scope.isa) if is_possible else build.FALSE


def _conjunction(*conditions: Val | None) -> Val | None:
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result
