"""Control flow while tracing. A rewritten function does each `if`, loop and assignment through its `Frame`."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import reduce
from typing import Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Slice, Variable
from tilewright.frontend.loops import Loop, SerialLoop
from tilewright.frontend.names import Names, current_value, snapshot
from tilewright.frontend.source import Selection, Source, whole_body
from tilewright.frontend.tracer import Scope, tracer
from tilewright.frontend.values import Value, alternatives, as_boolean, as_condition, binary, convert, select
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT32, INT32, DType
from tilewright.ir.expressions import Buffer, Const, Expr, Load
from tilewright.ir.operators import Op
from tilewright.ir.statements import Alloc, Assert, Block, Break, Continue, If, Store, While

Thunk = Callable[[], Any]


def is_run_time(thing: object) -> bool:
    return isinstance(thing, Value) and not isinstance(thing.expr, Const)


class Branch:
    """One `if` statement. `then` and `otherwise` say whether to trace that side."""

    def __init__(self, test: object) -> None:
        if is_run_time(test):
            tracer().settle()
        self._condition = as_condition(test) if is_run_time(test) else None
        self._taken = self._condition is not None or bool(test)

    def then(self) -> bool:
        if self._condition is not None:
            self._location, self._scope = tracer().here(), tracer().open("branch", condition=self._condition)
        return self._taken

    def otherwise(self) -> bool:
        if self._condition is None:
            return not self._taken
        self._then = tracer().close(self._scope)
        self._scope.alternative = self._scope = tracer().open("branch", condition=build.negate(self._condition))
        return True

    def end(self) -> None:
        if self._condition is not None:
            tracer().emit(If(self._condition, self._then, tracer().close(self._scope), location=self._location))


def jump(kind: type[Break | Continue]) -> None:
    loops = [scope for scope in tracer().scopes if scope.kind in ("loop", "parallel", "launch")]
    if not loops or loops[-1].kind == "launch":
        raise CompileError(f"`{kind.__name__.lower()}` is not inside a run-time loop of this launch")
    if kind is Break and loops[-1].kind == "parallel":
        raise CompileError("`break` has no meaning in T.Parallel, whose iterations are unordered", "Use `if`.")
    if kind is Break and loops[-1].axes > 1:
        raise CompileError("`break` in T.grid would leave only its last axis", "Write the loops out with T.serial.")
    tracer().check_side_effects(loops[-1])
    tracer().emit(kind())


def _choice(condition: Expr, if_true: tuple[object, Block], if_false: tuple[object, Block]) -> Value:
    """A conditional expression. Where a side takes statements to compute, as a shuffle does, it is a branch."""
    if not (if_true[1] or if_false[1]):
        return select(condition, if_true[0], if_false[0])
    pairs, as_result = alternatives(if_true[0], if_false[0])
    results = {Buffer("chosen", (), pair[0].dtype, "var"): pair for pair in pairs}
    sides = (
        Block([*made, *(Store(result, (), pair[side]) for result, pair in results.items())])
        for side, (_, made) in enumerate((if_true, if_false))
    )
    for result in results:
        tracer().emit(Alloc(result))
    tracer().emit(If(condition, *sides))
    return as_result(*(Load(result, ()) for result in results))


def _held(value: object) -> Any:
    if isinstance(value, Variable) and not value.is_named:
        return value
    return tuple(map(_held, value)) if type(value) is tuple else snapshot(current_value(value))


class _OpenLoop(NamedTuple):
    iterable: object
    scope: Scope
    iterations: int
    """How many times its body is sure to be traced."""


class Frame(Names):
    """One call of a kernel function or macro."""

    branch = Branch

    def __init__(self, source: Source) -> None:
        super().__init__(source.function)
        self._source, self._depth = source, len(tracer().scopes)
        self._loops: list[_OpenLoop] = []

    def run(self, values: Iterable[object], select: Selection = whole_body) -> Any:
        """Trace the function, given a value for each parameter."""
        tracer().calls.append(self._call)
        try:
            result = self._source.rewritten(select)(self, *values)
        finally:
            tracer().calls.pop()
        self.leave()
        return result

    def before_statement(self, *names: str) -> None:
        self._call.names = names

    def after_statement(self) -> None:
        active = tracer()
        if watch := active.scopes[-1].watch:
            watch.after_statement(active.here)

    def declare(self, name: str, annotation: object, value: object) -> Any:
        """`name: annotation` for a parameter. Only an eager function gives it a meaning."""
        return value

    def hold(self, value: object, stores: bool) -> Any:
        """The right side of an assignment to several targets, taken before any of them changes."""
        if stores and isinstance(value, tuple) and any(isinstance(item, Slice) for item in value):
            raise CompileError("slices cannot be assigned several at once", "Move one at a time, through a tile.")
        return _held(value)

    def fetched(self, value: object) -> Any:
        """An item or attribute on the right of an assignment. A variable found there is read, and not renamed."""
        return current_value(value)

    def loop(self, iterable: Iterable[object], may_skip: bool) -> Iterator[object]:
        """Trace a run-time loop's body once; unroll anything else. `may_skip` says that the body has a jump."""
        if isinstance(iterable, Value) and not isinstance(iterable, Loop):
            raise CompileError(f"cannot loop over the scalar `{iterable}`", "Use `range` or T.serial.")
        iterations = len(iterable) if isinstance(iterable, Sized) and not may_skip else 1
        self._loops.append(_OpenLoop(iterable, tracer().scopes[-1], iterations))
        if isinstance(iterable, Loop):
            yield from iterable.trace()
        else:
            tracer().expect_expansions(math.prod(loop.iterations for loop in self._loops))
            for item in iterable:
                tracer().expand()
                yield item
        self._loops.pop()

    def while_loop(self, test: Thunk) -> Iterator[None]:
        active = tracer()
        location, scope = active.here(), active.open("loop")
        outcome = test()
        if not is_run_time(outcome):
            if outcome:
                raise CompileError(
                    "this `while` tests a Python value, so it would never end",
                    "Test a run-time value such as a T.alloc_var, or unroll with `for` over a Python list.",
                )
            active.close(scope)
            return
        condition = as_condition(outcome)
        active.forget(outcome)
        if scope.statements:  # Computing the test takes statements, so it moves into the body.
            active.emit(If(build.negate(condition), Block([Break()])))
            condition = build.TRUE
        self._loops.append(_OpenLoop(Loop(), scope, 1))
        yield
        self._loops.pop()
        active.emit(While(condition, active.close(scope), location=location))

    def leaves_python_loop(self, keyword: str) -> bool:
        """Record a `break` or `continue`, or return True to let Python do it in an unrolled loop."""
        iterable, scope, _ = self._loops[-1]
        if isinstance(iterable, Loop):
            if iterable.runs_once:
                raise CompileError(
                    f"`{keyword}` has no meaning in T.thread_binding, which does not repeat", "Use `if`."
                )
            jump(Break if keyword == "break" else Continue)
            return False
        if tracer().scopes[-1] is not scope:
            raise CompileError(f"a run-time `{keyword}` cannot act on a loop that is unrolled", "Loop with T.serial.")
        if keyword == "break":
            self._loops.pop()
        return True

    def returning(self, value: object) -> Any:
        if any(scope.kind != "launch" for scope in tracer().scopes[self._depth :]):
            raise CompileError("`return` cannot leave a run-time loop or `if`", "Put the rest under `else`.")
        return snapshot(current_value(value))

    def check(self, test: object, source: str, message: Thunk) -> None:
        if is_run_time(test):
            tracer().emit(Assert(as_condition(test), str(message() or source)))
        elif not test:
            raise AssertionError(message() or source)

    def refuse(self, problem: str) -> None:
        raise CompileError(problem)

    def choose(self, test: object, if_true: Thunk, if_false: Thunk) -> Any:
        if not is_run_time(test):
            return if_true() if test else if_false()
        return _choice(as_condition(test), tracer().aside(if_true), tracer().aside(if_false))

    def connect(self, keyword: str, left: object, right: Thunk) -> Any:
        """`left and right`, or `left or right`."""
        if not is_run_time(left):
            return right() if bool(left) == (keyword == "and") else left
        value, made = tracer().aside(right)
        first, second = (as_boolean(side, f"an operand of `{keyword}`") for side in (left, value))
        if not second.loads and not made:
            return Value(build.apply(Op(keyword), first, second))
        sides = ((value, made), (keyword == "or", Block()))
        return _choice(first, *sides[:: 1 if keyword == "and" else -1])

    def negate(self, operand: object) -> Any:
        return Value(build.negate(as_boolean(operand, "the operand of `not`"))) if is_run_time(operand) else not operand

    def compare(self, left: object, test: Callable[[Any, Any], Any], operand: Thunk, *rest: Any) -> Any:
        """`a < b <= c`, given as `a`, then a test and an operand for each link."""
        right = operand()
        return self.connect("and", test(left, right), lambda: self.compare(right, *rest)) if rest else test(left, right)

    def iterable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function to call where a `for` statement calls `range`."""
        return serial if function is builtins.range else function

    def builtin(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Extend `max`, `min`, `int`, `float` and `bool` to run-time values."""

        def call(*args: Any, **keywords: Any) -> Any:
            if function in (max, min) and not keywords:
                args = tuple(args[0]) if len(args) == 1 else args
                if any(isinstance(arg, Value) for arg in args):
                    return reduce(lambda a, b: binary(Op(function.__name__), a, b), args)
                return function(args)
            if function in _CONVERSIONS and len(args) == 1 and is_run_time(args[0]):
                return convert(args[0], _converted_type(args[0].expr.dtype, _CONVERSIONS[function]))
            return function(*args, **keywords)

        return call


_CONVERSIONS: dict[object, DType] = {int: INT32, float: FLOAT32, bool: BOOL}


def _converted_type(own: DType, usual: DType) -> DType:
    """As in Python, `int` of an integer and `float` of a float lose nothing."""
    is_same_kind = (own.is_integer and usual.is_integer) or (own.is_float and usual.is_float)
    return own if is_same_kind and not usual.holds(own) else usual


def serial(start: object, stop: object = None, step: object = None) -> SerialLoop:
    """A loop with `range`'s arguments."""
    return SerialLoop(0 if stop is None else start, start if stop is None else stop, 1 if step is None else step)
