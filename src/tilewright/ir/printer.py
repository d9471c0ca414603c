"""The IR as text, for people. Variables and buffers that share a name get a numbered suffix."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.concurrency import Role, Roles
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX
from tilewright.ir.expressions import Apply, Buffer, CachePolicy, Cast, Const, Expr, Load, Reinterpret, Select, Var
from tilewright.ir.operators import Op

_INFIX = {
    **{op: (symbol, 1) for op, symbol in {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}.items()},
    **{op: (symbol, 2) for op, symbol in {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}.items()},
    **{op: (symbol, 3) for op, symbol in {Op.ADD: "+", Op.SUB: "-"}.items()},
    **{op: (symbol, 4) for op, symbol in {Op.MUL: "*", Op.DIV: "/", Op.FLOORDIV: "//", Op.FLOORMOD: "%"}.items()},
}
_ABSTRACT = (s.Stmt, s.TileOp, s.Group, s.PipelinePart, s.Update)


def format_expr(expr: Expr) -> str:
    return _Printer().expr(expr)


def format_shape(extents: Iterable[Expr]) -> str:
    printer = _Printer()
    return "×".join(printer.expr(extent, 5) for extent in extents) or "a scalar"


def format_line(stmt: s.Print, values: Iterable[object]) -> str:
    """What a `Print` statement prints."""
    typed = (expr.dtype.working.numpy.type(value) for expr, value in zip(stmt.values, values, strict=True))
    return stmt.text.format(*map(str, typed))


def format_function(function: s.Function) -> str:
    printer = _Printer()
    params = ", ".join(printer.declaration(param) for param in (*function.params, *function.scratch))
    return "\n".join([f"def {function.name}({params}):", *printer.block(function.body)]) + "\n"


def _suffix(cache: CachePolicy | None) -> str:
    return f".{cache.operator}" if cache else ""


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Var | Buffer, str] = {}
        self._uses: Counter[str] = Counter()

    def name(self, named: Var | Buffer) -> str:
        if named not in self._names:
            count = self._uses[named.name]
            self._uses[named.name] += 1
            self._names[named] = f"{named.name}.{count}" if count else named.name
        if isinstance(named, Buffer) and named.base:
            return f"view({self.name(named.base)}, {named.dtype}[{self.list(named.shape)}])"
        return self._names[named]

    def list(self, exprs: Iterable[Expr]) -> str:
        return ", ".join(self.expr(expr) for expr in exprs)

    def expr(self, expr: Expr, context: int = 0) -> str:
        match expr:
            case Var():
                return self.name(expr)
            case Const():
                text = str(expr.dtype.working.numpy.type(expr.value))
                return text if expr.dtype in (INDEX, FLOAT32, BOOL) else f"{expr.dtype}({text})"
            case Load():
                return self.element(expr.buffer, expr.indices) + _suffix(expr.cache)
            case Cast():
                return f"{expr.dtype}({self.expr(expr.value)})"
            case Reinterpret():
                return f"reinterpret({self.expr(expr.value)}, {expr.dtype})"
            case Select():
                return f"select({self.list(expr.operands)})"
            case Apply(args=(a, b)) if expr.op in _INFIX:
                symbol, level = _INFIX[expr.op]
                text = f"{self.expr(a, max(level, 3))} {symbol} {self.expr(b, level + 1)}"
                return f"({text})" if level < context else text
        assert isinstance(expr, Apply)
        return f"{expr.op}({self.list(expr.args)})"

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        return f"{self.name(buffer)}[{self.list(indices)}]" if indices else self.name(buffer)

    def region(self, region: s.Region) -> str:
        text = self.name(region.buffer)
        if not region.is_whole:
            parts = (
                self.expr(start) + (f" :+ {self.expr(extent, 5)}" if axis in region.axes else "")
                for axis, (start, extent) in enumerate(zip(region.origin, region.extents, strict=True))
            )
            text += f"[{', '.join(parts)}]"
        text += "" if list(region.axes) == sorted(region.axes) else f".axes{region.axes}"
        return text + _suffix(region.cache)

    def declaration(self, named: Var | Buffer) -> str:
        if isinstance(named, Var):
            return f"{self.name(named)}: {named.dtype}"
        text = f"{self.name(named)}: {named.space} {named.dtype}[{self.list(named.shape)}]"
        text += f" strides({self.list(named.strides)})" if named.strides else ""
        text += f" layout{named.layout}" if named.layout else ""
        text += "" if named.offset is None else f" at {named.offset}"
        text += "" if named.swizzle == "standard" else f" swizzle({self.part(named.swizzle)})"
        return text + (f" safe({self.expr(named.safe_value)})" if named.safe_value else "")

    def block(self, block: s.Block) -> Iterator[str]:
        yield from ("    " + line for stmt in block for line in self.statement(stmt))
        if not block:
            yield "    pass"

    def statement(self, stmt: s.Stmt) -> Iterator[str]:
        header = self.header(stmt)
        portable: Any = next(kind for kind in type(stmt).__mro__ if kind.__module__ == s.__name__)
        if portable is not type(stmt) and portable not in _ABSTRACT:  # A target's refinement of it.
            header += f"  # {self.generic(stmt, skipped=[field.name for field in fields(portable)])}"
        yield header
        match stmt:
            case s.If():
                yield from self.block(stmt.then)
                if stmt.otherwise:
                    yield "else:"
                    yield from self.block(stmt.otherwise)
            case Roles():
                yield from self.block(stmt.roles)
            case s.For() | s.While() | s.Parallel() | s.Launch() | s.Group() | Role():
                if isinstance(stmt, s.Launch) and stmt.setup:
                    yield "    once for each worker:"
                    yield from ("    " + line for line in self.block(stmt.setup))
                yield from self.block(stmt.body)
                if isinstance(stmt, s.Launch) and stmt.teardown:
                    yield "    at the end of each worker:"
                    yield from ("    " + line for line in self.block(stmt.teardown))

    def header(self, stmt: s.Stmt) -> str:
        match stmt:
            case s.Let():
                return f"{self.name(stmt.var)} = {self.expr(stmt.value)}"
            case s.Shuffle():
                return f"{self.name(stmt.var)} = shuffle({self.list([stmt.value, stmt.source])})"
            case s.ThreadReduce():
                return f"{self.name(stmt.var)} = thread_{stmt.op}({self.expr(stmt.value)}, {stmt.width}, {stmt.stride})"
            case s.Atomic():
                ordered = "" if stmt.order == "relaxed" else f", {stmt.order}"
                value = self.expr(stmt.value) + (f" if {self.expr(stmt.expected)}" if stmt.expected is not None else "")
                call = f"atomic_{stmt.op}({self.element(stmt.buffer, stmt.indices)}, {value}{ordered})"
                return f"{self.name(stmt.var)} = {call}" if stmt.var else call
            case s.Barrier():
                return f"barrier({stmt.among}{f', {stmt.count}' if stmt.count else ''})"
            case s.Print():
                return f"print({stmt.text!r}, {self.list(stmt.values)})"
            case s.Scan():
                return f"scan_{stmt.op}({self.region(stmt.source)}, {self.region(stmt.target)}, reverse={stmt.reverse})"
            case s.Attach():
                return f"attach {self.declaration(stmt.buffer)} at {self.expr(stmt.address)}"
            case s.Alloc():
                return f"alloc {self.declaration(stmt.buffer)}"
            case s.Store():
                return f"{self.element(stmt.buffer, stmt.indices)}{_suffix(stmt.cache)} <- {self.expr(stmt.value)}"
            case s.If():
                return f"if {self.expr(stmt.condition)}:"
            case s.For():
                stages = f", num_stages={stmt.num_stages}" if stmt.num_stages else ""
                factor = f", unroll_factor={stmt.unroll_factor}" if stmt.unroll_factor else ""
                kind = "pipeline" if isinstance(stmt, s.Pipeline) else "range"
                return f"for {self.name(stmt.var)} in {kind}({self.expr(stmt.extent)}{stages}{factor}):"
            case s.While():
                return f"while {self.expr(stmt.condition)}:"
            case s.Assert():
                return f"assert {self.expr(stmt.condition)}, {stmt.message!r}"
            case s.DistributedLoop():
                options = f"layout={stmt.layout}{', in_replicas' if stmt.in_replicas else ''}"
                return f"for {self.list(stmt.vars)} in distributed({self.list(stmt.extents)}, {options}):"
            case s.Parallel():
                return f"for {self.list(stmt.vars)} in parallel({self.list(stmt.extents)}):"
            case s.Launch():
                options = f"{self.name(stmt.thread)} < {stmt.threads}"
                if stmt.progress != "independent":
                    options += f", {stmt.progress}"
                if stmt.spare_threads:
                    options += f", spare_threads={stmt.spare_threads}"
                if order := stmt.order:
                    options += f", order=({order.across}, {order.down}, width={self.expr(order.width)})"
                return f"for {self.list(stmt.vars)} in launch({self.list(stmt.extents)}, {options}):"
            case s.Group():
                return self.generic(stmt, skipped=["location", "body"]).removesuffix("()") + ":"
            case Roles():
                return "roles:"
            case Role():
                thread = f" as {self.name(stmt.thread)}" if stmt.thread else ""
                return f"warps {', '.join(map(str, stmt.warps))}{thread}:"
            case s.Wait():
                return f"wait(pending={stmt.pending}{'' if stmt.queue == 'copies' else f', queue={stmt.queue}'})"
            case s.Break() | s.Continue() | s.Exit():
                return type(stmt).__name__.lower()
            case s.Prefetch():
                return f"prefetch({self.region(stmt.region)})"
            case s.Copy():
                return f"copy({self.region(stmt.source)}, {self.region(stmt.target)})"
            case s.Fill():
                return f"fill({self.region(stmt.target)}, {self.expr(stmt.value)})"
            case s.Gemm():
                options = "" if stmt.clear is build.FALSE else f", clear={self.expr(stmt.clear)}"
                options += ", tf32" if stmt.allows_tf32 else ""
                options += f", live=({self.list(stmt.live)})" if stmt.live else ""
                return f"gemm({', '.join(map(self.region, (stmt.a, stmt.b, stmt.c)))}, {stmt.dtype}{options})"
            case s.Reduce():
                options = ("" if stmt.clear else ", clear=False") + (
                    ", propagate_nan=True" if stmt.propagate_nan else ""
                )
                options += ", absolute=True" if stmt.absolute else ""
                return f"reduce_{stmt.op}({self.region(stmt.source)}, {self.region(stmt.target)}{options})"
        call = self.generic(stmt, skipped=["location", "var"])
        return f"{self.name(stmt.binds)} = {call}" if stmt.binds else call

    def generic(self, node: Any, skipped: Container[str] = ()) -> str:
        """Any other node, such as a target's own, as a call with each field that does not have its default."""
        values = ((field, getattr(node, field.name)) for field in fields(node) if field.name not in skipped)
        parts = (f"{field.name}={self.part(value)}" for field, value in values if value != field.default)
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(node).__name__).lower()
        return f"{name}({', '.join(parts)})"

    def part(self, value: object) -> str:
        match value:
            case Expr():
                return self.expr(value)
            case Affine():
                return self.expr(value.expr)
            case Buffer():
                return self.name(value)
            case s.Region():
                return self.region(value)
            case CachePolicy():
                return value.operator
            case tuple() | list():
                return f"({', '.join(map(self.part, value))})"
        return self.generic(value) if is_dataclass(value) and type(value).__str__ is object.__str__ else str(value)
