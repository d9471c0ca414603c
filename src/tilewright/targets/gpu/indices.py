"""A thread's indices and addresses as LLVM values, in 32 bits wherever their range allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX, INT32, UINT32
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Select, Var
from tilewright.ir.facts import Facts
from tilewright.ir.operators import COMPARISONS, Op
from tilewright.ir.simplify import fit_int32
from tilewright.ir.statements import For, Region, While
from tilewright.ir.traversal import bound_variables, subexpressions, walk
from tilewright.ir.traversal import expressions as statement_expressions
from tilewright.targets.gpu.instructions import Address, Instructions
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.shared_memory import Swizzle, byte_offset
from tilewright.targets.llvm import conversions, expressions
from tilewright.targets.llvm.builder import Val


class IndexEvaluator(expressions.Evaluator):
    """What loads nothing is emitted once for all the statements that it dominates."""

    def __init__(self, instructions: Instructions, plan: Plan) -> None:
        self.values: dict[Var, Val] = {}
        super().__init__(instructions.code, self.values)
        self.instructions, self.plan, self.facts = instructions, plan, plan.facts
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
        """Of an element that is in range."""
        buffer = point.buffer
        if buffer.space == "shared":
            if own := self.plan.swizzles.get(buffer):
                return self.in_tile(buffer, own(byte_offset(buffer, point.origin, self.facts, None), self.facts))
            swizzle: Swizzle = "skewed" if buffer in self.plan.skewed else "standard"
            return self.in_tile(buffer, byte_offset(buffer, point.origin, self.facts, swizzle))
        pairs = zip(point.origin, self.plan.alignment.strides(buffer), strict=True)
        offset = sum((bytes_along(Affine.of(index), stride, buffer) for index, stride in pairs), Affine({}))
        near = offset.constant if abs(offset.constant) < 1 << 31 else 0
        is_constant = self.plan.function.disjoint and not self.plan.dependences.others_may_write(buffer)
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
        """For an instruction that applies a tile's swizzle itself."""
        return self.in_tile(point.buffer, byte_offset(point.buffer, point.origin, self.facts, None))

    def in_tile(self, tile: Buffer, offset: Affine) -> Address:
        base = self.short((offset - offset.constant).expr) + self.instructions.shared_start()
        return Address("shared", base, self.plan.offsets[tile.memory] + offset.constant)


def bytes_along(index: Affine, stride: Expr, tensor: Buffer) -> Affine:
    """A run-time stride multiplies each term apart, so that what a loop leaves alone can be hoisted."""
    terms = (Affine.of(build.mul(atom, stride)) * factor for atom, factor in index.terms.items())
    return sum(terms, Affine.of(stride) * index.constant) * tensor.dtype.bytes
