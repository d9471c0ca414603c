"""A thread's expressions and arrays as LLVM values.

A narrow float stays in its stored form until arithmetic needs it, so moving one costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import fit_int32
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BY_NAME, FLOAT32, INDEX, INT32, UINT32, DType
from tilewright.ir.elementwise import contracted
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Select, Var, static_shape
from tilewright.ir.operators import COMPARISONS, Op, rounds
from tilewright.ir.statements import For, Region, While
from tilewright.ir.traversal import bound_variables, subexpressions, walk
from tilewright.ir.traversal import expressions as statement_expressions
from tilewright.targets.gpu.alignment import bytes_along
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.instructions import Address, Instructions
from tilewright.targets.gpu.shared_memory import byte_offset, start_of, unswizzled_offset
from tilewright.targets.gpu.vectors import bounds_check
from tilewright.targets.llvm import conversions, expressions
from tilewright.targets.llvm.builder import Variable
from tilewright.targets.llvm.values import Val

# A thread's indices and addresses as LLVM values, in 32 bits wherever their range allows.


class IndexEvaluator(expressions.Evaluator):
    """What loads nothing is emitted once for all the statements that it dominates."""

    def __init__(self, instructions: Instructions, context: Context) -> None:
        self.values: dict[Var, Val] = {}
        super().__init__(instructions.code, self.values)
        self.instructions, self.context, self.facts = instructions, context, context.facts
        self._starts: dict[Buffer, Var] = {}
        self._pure: dict[tuple[str, Expr], Val] = {}
        self._loaded: dict[tuple[str, Expr], Val] = {}

    @contextmanager
    def nested(self, facts: Facts) -> Iterator[None]:
        """What is computed inside a branch or a loop is forgotten after it."""
        outer, count, self.facts = self.facts, len(self._pure), facts
        yield
        self.facts = outer
        while len(self._pure) > count:
            self._pure.popitem()

    @contextmanager
    def afresh(self, variables: Iterable[Var]) -> Iterator[None]:
        """What depends on some 32-bit variables is computed here, and not ahead of a loop, where it takes registers."""
        known, values = self._pure, {var: self.values[var] for var in variables}
        self._pure = {key: value for key, value in known.items() if key[1].variables.isdisjoint(values)}
        self.values.update({var: self.instructions.opaque(value.to(UINT32)).to(INDEX) for var, value in values.items()})
        yield
        self._pure = known
        self.values.update(values)

    def hoist(self, loop: For | While) -> None:
        """Divide by run-time values ahead of a loop. LLVM will not, for fear of a trap."""
        inner = bound_variables([loop])
        for expr in subexpressions(expr for stmt in walk(loop.body) for expr in statement_expressions(stmt)):
            if isinstance(expr, Apply) and expr.op in (Op.FLOORDIV, Op.FLOORMOD) and expr.dtype is INDEX:
                if expr.args[1].variables and not expr.loads and not expr.variables & inner:
                    self(expr)
                    self.short(expr)

    def next_statement(self) -> None:
        self._loaded.clear()

    def bind_tensor(self, tensor: Buffer, address: Val) -> None:
        self._starts[tensor] = Var(tensor.name, serial=-2)
        self.values[self._starts[tensor]] = address

    def __call__(self, expr: Expr) -> Val:
        return self._once("value", expr, self.emit)

    def predicate(self, condition: Expr) -> Val | None:
        return None if condition is build.TRUE else self(condition)

    def _once(self, form: str, expr: Expr, emit: Callable[[Expr], Val]) -> Val:
        known = self._loaded if expr.loads else self._pure
        if (form, expr) not in known:
            known[form, expr] = emit(expr)
        return known[form, expr]

    def emit(self, expr: Expr) -> Val:
        match expr:
            case Apply() | Select() if expr.dtype is INDEX and self._has_short_form(expr) and self.fits(expr):
                return self.short(expr).to(UINT32 if self.facts.interval(expr)[0] >= 0 else INT32).to(INDEX)
            case Apply(args=(a, b)) if expr.op in COMPARISONS and a.dtype is INDEX:
                ends = [*self.facts.interval(a), *self.facts.interval(b)]
                for dtype in (INT32, UINT32):
                    if dtype.limits[0] <= min(ends) and max(ends) <= dtype.limits[1]:
                        return expressions.apply(expr.op, dtype, self.short(a).to(dtype), self.short(b).to(dtype))
            case Cast(value=wide) if wide.dtype is INDEX and (expr.dtype in (INT32, UINT32) or self.fits(wide)):
                return conversions.convert(self.short(wide), INT32, expr.dtype)
        return super().emit(expr)

    def fits(self, *exprs: Expr) -> bool:
        return fit_int32(exprs, self.facts)

    def _has_short_form(self, expr: Expr) -> bool:
        match expr:
            case Select() | Apply(op=Op.ADD | Op.SUB | Op.MUL | Op.NEG | Op.AND | Op.OR | Op.XOR):
                return True
            case Apply(op=Op.FLOORDIV | Op.FLOORMOD | Op.MIN | Op.MAX):
                return self.fits(*expr.args) and self.fits(expr)
        return False

    def short(self, expr: Expr) -> Val:
        """An index's low 32 bits."""
        return self._once("short", expr, self._short)

    def _short(self, expr: Expr) -> Val:
        if isinstance(expr, Const):
            return self.code.const(INT32.wrap(expr.value), INT32)
        if not self._has_short_form(expr):
            return self(expr).to(INT32)
        if isinstance(expr, Select):
            return self.code.select(self(expr.condition), self.short(expr.if_true), self.short(expr.if_false))
        assert isinstance(expr, Apply)
        args = [self.short(arg) for arg in expr.args]
        if expr.op in (Op.FLOORDIV, Op.FLOORMOD):
            dividend, divisor = (self.facts.interval(arg)[0] for arg in expr.args)
            if dividend >= 0 and divisor > 0:
                a, b = (arg.to(UINT32) for arg in args)
                return (a // b if expr.op is Op.FLOORDIV else a % b).to(INT32)
            if isinstance(constant := expr.args[1], Const) and divisor > 0:
                return expressions.floor_by_constant(expr.op, args[0], constant.value)
        return expressions.apply(expr.op, INT32, *args)

    def address(self, point: Region) -> Address:
        """The address of an element that is in range."""
        buffer = point.buffer
        if buffer.space != "global":
            return self.in_tile(buffer, byte_offset(buffer, point.origin, self.facts))
        pairs = zip(point.origin, self.context.alignment.strides(buffer), strict=True)
        offset = sum((bytes_along(Affine.of(index), stride, buffer) for index, stride in pairs), Affine({}))
        near = offset.constant if abs(offset.constant) < 1 << 31 else 0
        is_constant = self.context.function.disjoint and not self.context.dependences.others_may_write(buffer)
        return Address("global", self.in_tensor(buffer, offset - near), near, point.cache, is_constant)

    def in_tensor(self, tensor: Buffer, offset: Affine) -> Val:
        return self._sum((offset + Affine.of(self._starts[tensor.memory])).expr)

    def _sum(self, address: Expr) -> Val:
        """In 64 bits all through, so that a loop can step a pointer."""
        if not isinstance(address, Apply) or address.op not in (Op.ADD, Op.SUB, Op.MUL):
            return self(address)
        op, args = address.op, address.args
        return self._once("sum", address, lambda _: expressions.apply(op, INDEX, *map(self._sum, args)))

    def corner_address(self, point: Region) -> Address:
        """The address before the swizzle, for an instruction that applies that itself."""
        return self.in_tile(point.buffer, unswizzled_offset(point.buffer, point.origin, self.facts))

    def in_tile(self, tile: Buffer, offset: Affine) -> Address:
        base = self.short((offset - offset.constant).expr) + self.instructions.shared_start()
        return Address("shared", base, start_of(tile) + offset.constant)


class ThreadEvaluator(IndexEvaluator):
    def __init__(self, instructions: Instructions, context: Context) -> None:
        super().__init__(instructions, context)
        self.variables: dict[Buffer, Variable] = {}
        self._stored_values: dict[Var, Val] = {}
        self._arrays: dict[Buffer, Val] = {}

    def bind(self, var: Var, stored: Val) -> None:
        self._stored_values[var], self.values[var] = stored, self.widened(stored, var.dtype)

    def emit(self, expr: Expr) -> Val:
        if _is_narrow(expr.dtype) and (isinstance(expr, Load) or _rounds(expr)):
            return self.widened(self.stored(expr), expr.dtype)
        if isinstance(expr, Apply) and expr.args[0].dtype.is_float:
            return self._unrounded(expr)
        return super().emit(expr)

    def load(self, load: Load) -> Val:
        return self.widened(self.stored(load), load.dtype)

    def _unrounded(self, expr: Apply) -> Val:
        dtype, is_fast = expr.args[0].dtype.working, self.context.function.fast_math
        if is_fast and dtype is FLOAT32 and expr.op in self.instructions.approximations:
            return self.instructions.approximations[expr.op](*map(self, expr.args))
        if is_fast and (fused := contracted(expr)) is not expr:
            return self(fused)
        return expressions.apply(expr.op, dtype, *map(self, expr.args))

    # Values as they are stored

    def widened(self, stored: Val, dtype: DType) -> Val:
        special = self.instructions.widened(stored, dtype) if _is_narrow(dtype) else None
        return conversions.from_stored(stored, dtype) if special is None else special

    def narrowed(self, value: Val, dtype: DType) -> Val:
        """Round a value of the working type."""
        special = self.instructions.narrowed(value, dtype) if _is_narrow(dtype) else None
        return conversions.to_stored(conversions.rounded(value, dtype), dtype) if special is None else special

    def stored_result(self, op: Op, result: Val, dtype: DType) -> Val:
        """An operator's result in the working type, as it is stored."""
        return self.narrowed(result, dtype) if _may_round(op, dtype) else conversions.to_stored(result, dtype)

    def stored(self, expr: Expr) -> Val:
        return self._once("stored", expr, self._stored)

    def _stored(self, expr: Expr) -> Val:
        match expr:
            case Load(buffer=Buffer(space="var")):
                held = self.variables[expr.buffer].get()
                return held.to(INDEX) if expr.dtype is INDEX else held
            case Load():
                place, check = self.element(expr.buffer, expr.indices)
                found = self.code.load(place, conversions.stored_type(expr.dtype))
                if check is None:
                    return found
                return self.code.select(check, found, self.stored(build.safe_value(expr.buffer)))
            case Var() if expr in self._stored_values:
                return self._stored_values[expr]
            case Select() if _is_narrow(expr.dtype):
                return self.code.select(self(expr.condition), self.stored(expr.if_true), self.stored(expr.if_false))
            case Apply() if _is_narrow(expr.dtype) and _rounds(expr):
                return self.narrowed(self._unrounded(expr), expr.dtype)
            case Cast() if _is_narrow(expr.dtype) and _rounds(expr):
                return self.narrowed(self(expr.value).to(FLOAT32), expr.dtype)
            case Const() if _is_narrow(expr.dtype):
                return self.code.const(stored_bits(expr), conversions.stored_type(expr.dtype))
        return conversions.to_stored(self(expr), expr.dtype)

    # A thread's arrays, which LLVM keeps in registers where their indices are constants

    def array(self, buffer: Buffer) -> Val:
        if buffer not in self._arrays:
            self._arrays[buffer] = self.code.stack((buffer.static_size or 1) * buffer.dtype.bytes)
        return self._arrays[buffer]

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Val, Val | None]:
        """A pointer that is always safe, and the condition that it is the element asked for."""
        if len(indices) == 1 and isinstance(at := indices[0], Const) and 0 <= at.value < (buffer.static_size or 0):
            return self.array(buffer).offset(at.value * buffer.dtype.bytes), None
        flat: Expr = build.ZERO
        for index, size in zip(indices, buffer.shape, strict=True):
            flat = build.add(build.mul(flat, size), index)
        check = bounds_check(Region(buffer, indices), self.facts)
        place = self.array(buffer).offset(self.short(build.select(check, flat, build.ZERO)), buffer.dtype)
        return place, self.predicate(check)

    def registers(self, first: Region, count: int) -> list[Val]:
        """Pointers to so many elements of an array, from one whose index is a constant."""
        (start,), size = static_shape(first.origin) or (), first.buffer.dtype.bytes
        return [self.array(first.buffer).offset(number * size) for number in range(start, start + count)]

    def read_words(self, first: Region, count: int) -> list[Val]:
        parts = (self.code.load(place, kind, lanes) for place, kind, lanes in self._word_places(first, count))
        return [part.regrouped(BY_NAME[f"uint{part.dtype.bits * part.lanes}"]) for part in parts]

    def write_words(self, first: Region, count: int, words: Sequence[Val]) -> None:
        for (place, kind, _), word in zip(self._word_places(first, count), words, strict=True):
            self.code.store(word.regrouped(kind), place)

    def _word_places(self, first: Region, count: int) -> Iterator[tuple[Val, DType, int]]:
        (start,), dtype = static_shape(first.origin) or (), first.buffer.dtype
        kind, size = UINT32 if dtype.bytes > 4 else conversions.stored_type(dtype), count * dtype.bytes
        for offset in range(start * dtype.bytes, start * dtype.bytes + size, 4):
            yield self.array(first.buffer).offset(offset), kind, min(size, 4) // kind.bytes


def _is_narrow(dtype: DType) -> bool:
    return dtype.working is not dtype


def _rounds(expr: Expr) -> bool:
    """Whether an expression is a float32 value, rounded."""
    if isinstance(expr, Apply):
        return _may_round(expr.op, expr.dtype)
    return isinstance(expr, Cast) and FLOAT32.holds(expr.value.dtype)


def _may_round(op: Op, dtype: DType) -> bool:
    """Rounding what is exact is harmless, unless it would saturate an infinity."""
    return rounds(op, dtype) or not dtype.is_float8


def stored_bits(constant: Const) -> int:
    if constant is build.const(0, constant.dtype):  # The usual case, without loading `ml_dtypes`.
        return 0
    return int(constant.dtype.numpy.type(constant.value).view(f"u{constant.dtype.bytes}"))
