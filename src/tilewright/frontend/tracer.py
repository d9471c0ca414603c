"""The state of one trace: the open scopes, and the statements recorded in each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from weakref import WeakValueDictionary

from tilewright.errors import CompileError, Error, Location
from tilewright.frontend.limits import MAX_EXPANSIONS, MAX_MACRO_DEPTH, MAX_NESTING, MAX_STATEMENTS
from tilewright.frontend.locating import Locator
from tilewright.frontend.side_effects import Call, Memos, Watch
from tilewright.ir import build
from tilewright.ir.expressions import Apply, Buffer, Cast, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import (
    Assert,
    Attach,
    Block,
    Break,
    Continue,
    Declaration,
    For,
    If,
    Launch,
    Let,
    Print,
    Stmt,
    TileOp,
    While,
)
from tilewright.ir.traversal import loads
from tilewright.passes.legalize.annotations import Annotations

if TYPE_CHECKING:
    from tilewright.frontend.loops import Grid
    from tilewright.frontend.values import Value

ScopeKind = Literal["function", "launch", "branch", "loop", "parallel", "lazy"]
"""A lazy scope is a side of a run-time `and`, `or` or conditional expression."""

Named = TypeVar("Named", Var, Buffer)

_HOST_STATEMENTS = Let | Attach | Assert | Print | If | For | While | Break | Continue | Launch
_active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


@dataclass(eq=False)
class Scope:
    kind: ScopeKind
    parent: Scope | None = None
    statements: list[Stmt] = field(default_factory=list)
    is_open: bool = True
    alternative: Scope | None = None
    """For the first side of a branch, the other side."""
    axes: int = 1
    """For a loop, how many it stands for."""
    counter: Var | None = None
    """For a loop, its outermost counter. Any younger variable may differ between its iterations."""
    condition: Expr | None = None
    """For a side of a branch, what holds there."""
    unsettled: WeakValueDictionary[int, Value] = field(default_factory=WeakValueDictionary)
    """The values made here whose loads have not been."""
    watch: Watch | None = None
    """For a scope that may run any number of times."""

    @property
    def block(self) -> Block:
        return Block(self.statements)

    def is_within(self, outer: Scope) -> bool:
        return self is outer or (self.parent is not None and self.parent.is_within(outer))

    def up_to(self, outer: Scope) -> Iterator[Scope]:
        """This scope and those around it that are inside `outer`."""
        if self is not outer and self.parent:
            yield self
            yield from self.parent.up_to(outer)


class Tracer:
    def __init__(self, root: FrameType, memos: Memos) -> None:
        self.scopes = [Scope("function")]
        self.scratch: list[Buffer] = []
        self.scalars: set[Var] = set()
        """The parameters that are not tensors."""
        self.pointers: list[Var] = []
        self.annotations = Annotations()
        self.unstaged_copies: list[tuple[Buffer, Buffer, bool]] = []
        self.view_checks: dict[Stmt, Buffer] = {}
        """The assertions that a view is as large as this memory."""
        self.outputs: list[Buffer] = []
        self.constants: dict[str, object] | None = None
        """The values of an eager function's `T.const` sizes."""
        self.grid: Grid | None = None
        self.conditions: list[Expr] = []
        """Those of the open `T.If` statements."""
        self.combiner: Callable[[Any, Any], Any] | None = None
        """That of the innermost `T.attr` with a reducer."""
        self.fast_math = self.manual_barriers = self.independent_blocks = False
        self.calls: list[Call] = []
        self.binding_scopes: dict[tuple[str, int], Scope] = {}
        """Where each name, in any function, was last bound to the object with that identity."""
        self.locator, self._memos = Locator(root), memos
        self._unnamed: set[Var | Buffer] = set()
        self._emitted = self._expansions = self._macro_depth = 0

    def inside(self, kind: ScopeKind) -> bool:
        return any(scope.kind == kind for scope in self.scopes)

    def open(self, kind: ScopeKind, *, counter: Var | None = None, condition: Expr | None = None) -> Scope:
        if len(self.scopes) > MAX_NESTING:
            raise CompileError(
                f"loops and branches nest more than {MAX_NESTING} deep", "Each `elif` is one level: write `if` instead."
            )
        self.settle()
        scope = self._enter(kind)
        scope.counter, scope.condition = counter or Var("iteration"), condition
        return scope

    def _enter(self, kind: ScopeKind) -> Scope:
        self.scopes.append(Scope(kind, self.scopes[-1], watch=None if kind == "launch" else Watch(self.calls)))
        return self.scopes[-1]

    def close(self, scope: Scope) -> Block:
        if self.scopes.pop() is not scope:
            raise CompileError("a run-time loop or branch was left by an exception or a jump that Python made")
        self.check_side_effects(scope)
        scope.is_open, scope.watch = False, None
        return scope.block

    def check_side_effects(self, scope: Scope) -> None:
        if scope.watch:
            scope.watch.check(self._memos, self.here)

    def expand(self) -> None:
        """Count an iteration of an unrolled loop, or a call of a macro."""
        self._expansions += 1
        self.expect_expansions(self._expansions)

    def expect_expansions(self, count: int) -> None:
        if count > MAX_EXPANSIONS:
            raise CompileError(
                f"the kernel unrolls over {MAX_EXPANSIONS:,} iterations and calls of macros",
                "Use a run-time loop: T.serial.",
            )

    @contextmanager
    def calling_macro(self) -> Iterator[None]:
        self.expand()
        if self._macro_depth == MAX_MACRO_DEPTH:
            raise CompileError(
                f"macros call each other more than {MAX_MACRO_DEPTH} deep",
                "Both sides of a run-time `if` are traced, so a recursion must end on a compile-time value.",
            )
        self._macro_depth += 1
        try:
            yield
        finally:
            self._macro_depth -= 1

    def emit(self, stmt: Stmt) -> None:
        self._emitted += 1
        if self._emitted > MAX_STATEMENTS:
            raise CompileError(f"the kernel has over {MAX_STATEMENTS:,} statements", "Use a run-time loop: T.serial.")
        if not self.inside("launch") and (any(loads(stmt)) or not isinstance(stmt, _HOST_STATEMENTS)):
            raise CompileError("memory or a thread is used outside T.Kernel", "Move this inside `with T.Kernel(...)`.")
        if isinstance(stmt, TileOp) and self.inside("parallel"):
            raise CompileError(
                f"a tile operation ({type(stmt).__name__.lower()}) cannot be inside T.Parallel",
                "Move it out of the loop, or write it with elements.",
            )
        if not isinstance(stmt, Let | Declaration):
            self.settle()
        self.scopes[-1].statements.append(stmt if stmt.location else replace(stmt, location=self.here()))

    def aside(self, thunk: Callable[[], Any]) -> tuple[Any, Block]:
        """What a thunk gives, and the statements that it makes, which are not yet recorded."""
        scope = self._enter("lazy")
        return thunk(), self.close(scope)

    def watch(self, value: Value) -> None:
        if self.scopes:  # A layout's function may be called after the body has ended.
            self.scopes[-1].unsettled[id(value)] = value

    def forget(self, value: Value) -> None:
        for scope in self.scopes:
            scope.unsettled.pop(id(value), None)

    def settle(self) -> None:
        """Before anything can write, read what the values that Python still holds were going to read.

        A load is otherwise made where it is used, which keeps most of them inside the statements that use them.
        """
        scopes = self.scopes
        for depth, scope in enumerate(scopes):
            if scope.unsettled:  # Each is read in its own scope, ahead of any lazy one that is open.
                self.scopes = scopes[: depth + 1]
                for value in list(scope.unsettled.values()):
                    value.freeze()
                self.scopes = scopes

    def let(self, value: Expr, name: str = "t") -> Var:
        var = Var(name, value.dtype)
        self.emit(Let(var, value))
        return var

    def freeze(self, *exprs: Expr, name: str = "t") -> tuple[Expr, ...]:
        """Expressions that keep their present values whatever is stored later.

        Integer sums stay visible around their loads, so that `offsets[b] + i` is still known to be contiguous in `i`.
        """
        frozen: dict[Expr, Expr] = {}

        def visit(expr: Expr) -> Expr:
            if expr.loads and expr not in frozen:
                linear = isinstance(expr, Cast) or (isinstance(expr, Apply) and expr.op in (Op.ADD, Op.SUB, Op.MUL))
                if linear and expr.dtype.is_integer:
                    frozen[expr] = build.with_operands(expr, tuple(map(visit, expr.operands)))
                else:
                    frozen[expr] = self.let(expr, name)
            return frozen.get(expr, expr)

        return tuple(map(visit, exprs))

    def unnamed(self, fresh: Named) -> Named:
        """Let a new variable or buffer take the first Python name that it is given."""
        self._unnamed.add(fresh)
        return fresh

    def offer_name(self, named: Var | Buffer, name: str) -> None:
        if named in self._unnamed:
            self._unnamed.remove(named)
            amend(named, name=name)

    def here(self) -> Location | None:
        return self.locator.here()


def amend(named: Var | Buffer, **changes: Any) -> None:
    """Change a node in place. Only a trace may, and only its own: no analysis has seen them yet."""
    vars(named).update(changes)


def is_tracing() -> bool:
    return _active.get() is not None


class OutsideKernelError(CompileError):
    pass


def tracer() -> Tracer:
    active = _active.get()
    if active is None:
        raise OutsideKernelError(
            "this works only inside a kernel", "Use it in a @T.prim_func, @T.macro or @tw.jit function."
        )
    return active


# A kernel checks its compile-time values with `assert` and `raise`, which callers may catch under either name.


class _FailedAssertion(CompileError, AssertionError): ...


class _BadValue(CompileError, ValueError): ...


class _NotImplemented(CompileError, NotImplementedError): ...


_CHECKS = {AssertionError: _FailedAssertion, ValueError: _BadValue, NotImplementedError: _NotImplemented}


@contextmanager
def tracing(fallback: Location, memos: Memos | None = None) -> Iterator[Tracer]:
    """Trace inside this context. Whatever goes wrong comes out as a `CompileError` at the user's line."""
    active = Tracer(sys._getframe(2), memos or Memos())
    token = _active.set(active)
    try:
        yield active
    except Error as error:
        error.location = error.location or active.locator.raised_at(error.__traceback__) or fallback
        raise
    except Exception as error:
        raise _translated(error, active.locator.raised_at(error.__traceback__) or fallback) from error
    finally:
        _active.reset(token)


def _translated(error: Exception, location: Location) -> CompileError:
    if isinstance(error, RecursionError):
        remedy = "End the recursion on a compile-time value, or split the expression into several statements."
        return CompileError("calls or expressions nest deeper than Python allows", remedy, location)
    if isinstance(error, MemoryError):
        return CompileError("the kernel's Python code ran out of memory while it was traced", location=location)
    kind = next((both for check, both in _CHECKS.items() if isinstance(error, check)), CompileError)
    remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in str(error)), "")
    return kind(f"{type(error).__name__}: {error}".removesuffix(": "), remedy, location)


_REMEDIES = {
    "does not support ufuncs": "NumPy's functions cannot take a kernel's values: use T's, such as T.exp.",
    "values to unpack": "A loop or T.Kernel gives one index for each of its extents.",
}
