"""Idioms of quantised code, whose integers are much narrower than a lane. Each gives None for any other expression."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add, or_
from typing import TYPE_CHECKING

from tilewright.analysis.facts import Interval
from tilewright.ir import build
from tilewright.ir.dtypes import BY_NAME, FLOAT32, INT32, UINT32
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Region
from tilewright.ir.traversal import subexpressions
from tilewright.targets.cpu.dots import ByteWords, sum_byte_products
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.layout import strides
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.values import Val

if TYPE_CHECKING:
    from tilewright.targets.cpu.lanes import LaneEvaluator

_TABLE = 16
_MOST_PARTS = 16  # Of an expression that is searched for a table.


def emit_idiom(expr: Expr, evaluator: LaneEvaluator) -> Val | None:
    found = (idiom(expr, evaluator) for idiom in (_bit_field, _code_book, _table_lookup, _byte_dot))
    return next((value for value in found if value is not None), None)


def _bit_field(expr: Expr, evaluator: LaneEvaluator) -> Val | None:
    """`packed[j // 2] >> j % 2 * 4 & 15` shifts the word that holds the byte, so that no byte need move."""
    match expr:
        case Apply(op=Op.AND, args=(Apply(op=Op.SHR, args=(Cast(value=Load() as load), shift)), Const(value=mask))):
            lowest, highest = evaluator.interval(shift)
        case _:
            return None
    mask = int(mask)
    if (
        (expr.dtype, load.dtype.bits) != (INT32, 8)
        or load.dtype.is_float
        or mask < 0
        or lowest < 0
        or mask << highest > 255
    ):
        return None
    patterns, scope = evaluator.patterns(Region.of(load)), evaluator.scope
    if (
        not patterns
        or len(patterns) > 1
        or evaluator.mask(evaluator.in_range(load.buffer, load.indices), 2) is not None
    ):
        return None
    (pattern,), size = patterns, max(patterns[0]) + 1
    if min(pattern) < 0 or size >= len(pattern) or size.bit_count() > 1:
        return None
    first = evaluator.window(load)
    words = scope.code.load(first, BY_NAME[f"uint{8 * min(size, 4)}"], -(-size // 4)).to(UINT32)
    words = words.shuffle([at // 4 for at in pattern]) if size > 4 else words
    return (words >> scope.code.vector([at % 4 * 8 for at in pattern], UINT32) + evaluator(shift).to(UINT32)).to(
        INT32
    ) & mask


def _table_lookup(expr: Expr, evaluator: LaneEvaluator) -> Val | None:
    """A function of four bits, such as `(code - 8) * scale`, is one permute of a vector of all its values."""
    lanes = evaluator.lanes
    if expr.dtype is not FLOAT32 or lanes is None or evaluator.scope.isa.lanes < _TABLE:
        return None

    def inputs(part: Expr) -> Iterator[Expr]:
        """The parts that change from one vector to the next."""
        if evaluator.varies(part) or lanes.var in part.variables:
            if isinstance(part, Var | Load) or _is_code(part, evaluator.interval):
                yield part
            else:
                yield from (found for operand in part.operands for found in inputs(operand))

    if len(subexpressions([expr])) > _MOST_PARTS or len(codes := set(inputs(expr))) != 1:
        return None
    if not _is_code(code := codes.pop(), evaluator.interval) or (isinstance(expr, Cast) and expr.value is code):
        return None
    each = Var("code", code.dtype)
    evaluator.scope.values[each] = evaluator.code.vector(range(_TABLE), code.dtype)
    return _looked_up(evaluator.first_lane(build.substitute(expr, {code: each})), code, evaluator)


def _code_book(expr: Expr, evaluator: LaneEvaluator) -> Val | None:
    """So is `levels[code]`, where there are 16 levels."""
    if not isinstance(expr, Load) or not is_code_book(
        expr.buffer, expr.indices, evaluator.interval, evaluator.scope.isa
    ):
        return None
    if evaluator.lane_step(index := expr.indices[0]) is not None:
        return None
    table = evaluator.code.load(
        evaluator.scope.addresses[expr.buffer.memory], conversions.stored_type(expr.dtype), _TABLE
    )
    return _looked_up(conversions.from_stored(table, expr.dtype), _uncast(index), evaluator)


def is_code_book(
    buffer: Buffer, indices: Sequence[Expr], interval: Callable[[Expr], Interval], isa: InstructionSet
) -> bool:
    """Whether a load looks a code up in a table that two vectors can hold."""
    is_table = buffer.shape == (build.index(_TABLE),) and strides(buffer) == (build.ONE,)
    fits = buffer.dtype.working.bits == 32 and 2 * isa.lanes >= _TABLE
    return is_table and fits and _is_code(_uncast(indices[0]), interval)


def _uncast(index: Expr) -> Expr:
    return index.value if isinstance(index, Cast) else index


def _is_code(expr: Expr, interval: Callable[[Expr], Interval]) -> bool:
    lowest, highest = interval(expr) if expr.dtype.is_integer else (-1, 0)
    return 0 <= lowest <= highest < _TABLE


def _looked_up(table: Val, code: Expr, evaluator: LaneEvaluator) -> Val:
    """By a permute of each of the machine's vectors that the table fills."""
    width, picks = min(evaluator.scope.isa.lanes, _TABLE), evaluator(code).to(INT32)

    def permuted(first: int) -> Val:
        part, within = table.shuffle(range(first, first + width)), picks & width - 1
        found = table.code.const(0, table.dtype, picks.lanes)
        for lane in range(picks.lanes):  # LLVM knows this as a permute.
            found = found.with_lane(lane, part.lane(within.lane(lane)))
        return found

    return permuted(0) if width == _TABLE else table.code.select(picks < width, permuted(0), permuted(width))


def _byte_dot(expr: Expr, evaluator: LaneEvaluator) -> Val | None:
    """A sum of products of bytes, as `T.dp4a` writes, goes four at a time.

    Each four are put together in a word. Where they came from one, LLVM sees that, and uses it as it was.
    """

    def terms(part: Expr) -> list[Expr]:
        is_sum = (
            isinstance(part, Apply) and part.op is Op.ADD and part not in seen
        )  # One that is used twice stays whole.
        seen.add(part)
        return [term for operand in part.operands for term in terms(operand)] if is_sum else [part]

    def is_byte_product(term: Expr) -> bool:
        return (
            isinstance(term, Apply) and term.op is Op.MUL and all(_fits_byte(evaluator.interval(x)) for x in term.args)
        )

    def words(factors: tuple[Expr, ...]) -> ByteWords:
        fields = ((evaluator(factor) & 255) << 8 * position for position, factor in enumerate(factors))
        return ByteWords(reduce(or_, fields), *span(factors))

    def span(factors: tuple[Expr, ...]) -> Interval:
        ends = [end for factor in factors for end in evaluator.interval(factor)]
        return min(ends), max(ends)

    lanes, isa = evaluator.lanes, evaluator.scope.isa
    if expr.dtype is not INT32 or lanes is None or lanes.count % isa.lanes or not isa.extensions & {"pmaddwd", "sdot"}:
        return None
    if not isinstance(expr, Apply) or expr.op is not Op.ADD:
        return None
    seen: set[Expr] = set()
    every = terms(expr)
    products = [term for term in every if is_byte_product(term)]
    fours = [products[start : start + 4] for start in range(0, len(products) - 3, 4)]
    sides = [list(zip(*(term.operands for term in four), strict=True)) for four in fours]
    if not sides or not all(_fits_byte(span(side)) for pair in sides for side in pair):
        return None
    others = [*(term for term in every if not is_byte_product(term)), *products[4 * len(fours) :]]
    dot = sum_byte_products([(words(left), words(right)) for left, right in sides], lanes.count, isa)
    return reduce(add, map(evaluator, others), dot)


def _fits_byte(interval: Interval) -> bool:
    lowest, highest = interval
    return highest < 256 if lowest >= 0 else lowest >= -128 and highest < 128
