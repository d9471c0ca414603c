"""A thread's expressions and arrays as LLVM values.

A narrow float stays in its stored form until arithmetic needs it, so moving one costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.ir import build
from tilewright.ir.dtypes import BY_NAME, FLOAT32, INDEX, UINT32, DType
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Select, Var, static_shape
from tilewright.ir.operators import Op, rounds
from tilewright.ir.statements import Region
from tilewright.targets.gpu.indices import IndexEvaluator
from tilewright.targets.gpu.instructions import Instructions
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.transfers import bounds_check
from tilewright.targets.llvm import conversions, expressions
from tilewright.targets.llvm.builder import Val, Variable


class ThreadEvaluator(IndexEvaluator):
    def __init__(self, instructions: Instructions, plan: Plan) -> None:
        super().__init__(instructions, plan)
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
        dtype, is_fast = expr.args[0].dtype.working, self.plan.function.fast_math
        if is_fast and dtype is FLOAT32 and expr.op in self.instructions.approximations:
            return self.instructions.approximations[expr.op](*map(self, expr.args))
        if is_fast and expr.dtype is dtype and expr.op in (Op.ADD, Op.SUB):
            for position, (term, rest) in enumerate((expr.args, expr.args[::-1])):
                if isinstance(term, Apply) and term.op is Op.MUL:
                    a, b, c = *map(self, term.args), self(rest)
                    a, c = (a, c) if expr.op is Op.ADD else (-a, c) if position else (a, -c)
                    return self.code.elementwise("fma", a, b, c)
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
