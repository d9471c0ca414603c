"""The state of one trace: the open scopes, and the statements recorded in each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from weakref import WeakValueDictionary

from tilewright.errors import CompileError, Error
from tilewright.ir import build
from tilewright.ir.expressions import Apply, Buffer, Cast, Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.operators import Op
from tilewright.ir.statements import (
    Alloc,
    Assert,
    Attach,
    Block,
    Break,
    Continue,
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
from tilewright.location import Location

if TYPE_CHECKING:
    from tilewright.frontend.loops import Grid
    from tilewright.frontend.values import Value

ThreadLayout = Callable[[Sequence[Expr], Expr], Expr]
"""Given an index and a thread's number, the condition that the thread holds that element."""

ScopeKind = Literal["function", "launch", "branch", "loop", "parallel"]
Named = TypeVar("Named", Var, Buffer)

MAX_NESTING = 48
MAX_STATEMENTS = 100_000

_HOST_STATEMENTS = Let | Attach | Assert | Print | If | For | While | Break | Continue | Launch
_PACKAGE = Path(__file__).parent.parent
_INTERNAL = tuple(str(_PACKAGE / part) for part in ("frontend", "language", "ir", "schedule.py"))
_active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


@dataclass(eq=False)
class Scope:
    kind: ScopeKind
    parent: Scope | None = None
    statements: list[Stmt] = field(default_factory=list)
    is_open: bool = True
    alternative: Scope | None = None
    """For the first side of a branch, the other side."""

    @property
    def block(self) -> Block:
        return Block(self.statements)


class Tracer:
    def __init__(self, root: FrameType) -> None:
        self.scopes = [Scope("function")]
        self.scratch: list[Buffer] = []
        self.pointers: list[Var] = []
        self.reducers: dict[Buffer, Op] = {}
        self.owners: dict[Buffer, ThreadLayout] = {}
        self.loop_owners: dict[Var, ThreadLayout] = {}
        """Layouts given to T.Parallel loops, by their first variable."""
        self.outputs: list[Buffer] = []
        self.constants: dict[str, object] | None = None
        """The values of an eager function's `T.const` sizes."""
        self.facts = Facts()
        """The extent of every counter made so far."""
        self.grid: Grid | None = None
        self.conditions: list[Expr] = []
        """Those of the open `T.If` statements."""
        self.combiner: Callable[[Any, Any], Any] | None = None
        """That of the innermost `T.attr` with a reducer."""
        self.fast_math = False
        self.lazy_depth = 0
        self._root = root
        self._unnamed: set[Var | Buffer] = set()
        self._emitted = 0
        self._unsettled: WeakValueDictionary[int, Value] = WeakValueDictionary()

    def inside(self, kind: ScopeKind) -> bool:
        return any(scope.kind == kind for scope in self.scopes)

    def open(self, kind: ScopeKind) -> Scope:
        if len(self.scopes) > MAX_NESTING:
            raise CompileError(f"loops and branches nest more than {MAX_NESTING} deep")
        self.settle()
        self.scopes.append(Scope(kind, self.scopes[-1]))
        return self.scopes[-1]

    def close(self, scope: Scope) -> Block:
        if self.scopes.pop() is not scope:
            raise CompileError("a run-time loop or branch was left by an exception or a jump that Python made")
        scope.is_open = False
        self._unsettled.clear()
        return scope.block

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
        if not isinstance(stmt, Let | Alloc):
            self.settle()
        self.scopes[-1].statements.append(stmt if stmt.location else replace(stmt, location=self.here()))

    def aside(self, thunk: Callable[[], Any]) -> tuple[Any, Block]:
        """What a thunk gives, and the statements that it makes, which are not yet recorded."""
        statements, outer = self.scopes[-1].statements, self._unsettled
        start, self._unsettled = len(statements), WeakValueDictionary()
        self.lazy_depth += 1
        result = thunk()
        self.lazy_depth -= 1
        self._unsettled, made = outer, Block(statements[start:])
        del statements[start:]
        return result, made

    def watch(self, value: Value) -> None:
        self._unsettled[id(value)] = value

    def forget(self, value: Value) -> None:
        self._unsettled.pop(id(value), None)

    def settle(self) -> None:
        """Before anything can write, read what the values that Python still holds were going to read.

        A load is otherwise made where it is used, which keeps most of them inside the statements that use them.
        """
        pending = list(self._unsettled.values())
        self._unsettled.clear()
        for value in pending:
            value.freeze()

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
        frames = []
        for frame, _ in walk_stack(sys._getframe()):
            if frame is self._root:
                break
            frames.append((frame.f_code, frame.f_lasti))
        return _locate(reversed(frames))


def amend(named: Var | Buffer, **changes: Any) -> None:
    """Change a node in place. Only a trace may, and only its own: no analysis has seen them yet."""
    vars(named).update(changes)


def is_tracing() -> bool:
    return _active.get() is not None


def tracer() -> Tracer:
    active = _active.get()
    if active is None:
        raise CompileError("this works only inside a kernel", "Use it in a @T.prim_func, @T.macro or @tw.jit function.")
    return active


class _FailedAssertion(CompileError, AssertionError):
    """An `assert` on compile-time values, which callers may catch under either name."""


@contextmanager
def tracing(fallback: Location) -> Iterator[Tracer]:
    """Trace inside this context. Whatever goes wrong comes out as a `CompileError` at the user's line."""
    active = Tracer(sys._getframe(2))
    token = _active.set(active)
    try:
        yield active
    except Error as error:
        error.location = error.location or _raised_at(error.__traceback__) or fallback
        raise
    except Exception as error:
        location = None if isinstance(error, RecursionError) else _raised_at(error.__traceback__)
        kind = _FailedAssertion if isinstance(error, AssertionError) else CompileError
        raise kind(f"{type(error).__name__}: {error}".removesuffix(": "), location=location or fallback) from error
    finally:
        _active.reset(token)


def _raised_at(traceback: TracebackType | None) -> Location | None:
    sites = []
    for frame, _ in walk_tb(traceback):
        assert traceback is not None
        sites.append((frame.f_code, traceback.tb_lasti))
        traceback = traceback.tb_next
    return _locate(sites)


def _locate(sites: Iterable[tuple[CodeType, int]]) -> Location | None:
    """The chain of calls through the user's code, given each frame's code and instruction, outermost first."""
    location = None
    for code, offset in sites:
        if code.co_filename.startswith(_INTERNAL) or code.co_filename.endswith("contextlib.py"):
            continue
        line, last_line, start, end = _positions(code)[offset // 2]
        name = code.co_name
        if location and name.startswith("<") and location.file == code.co_filename and location.line == line:
            name, location = location.function, location.caller
        end = end if last_line == line else None
        location = Location(code.co_filename, line or code.co_firstlineno, name, start, end, location)
    return location


@lru_cache(maxsize=64)
def _positions(code: CodeType) -> list[tuple[int | None, int | None, int | None, int | None]]:
    return list(code.co_positions())
