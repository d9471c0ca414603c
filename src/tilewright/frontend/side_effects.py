"""Refuses a change of Python's state in the body of a run-time loop or branch, which is traced once.

The state that the body can reach is noted when it opens, and compared when it closes. So it does not matter what makes
the change, and state that is born in the body, or is put back by its end, may change freely.
"""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType
from typing import Any, TypeVar

from tilewright.errors import CompileError, Location
from tilewright.frontend import reads
from tilewright.frontend.captures import Captures, mutable_results
from tilewright.frontend.reads import MISSING, Read, closure_of
from tilewright.frontend.references import references

_LOCATED_STATEMENTS = 256
"""After so many in one body, a change is reported at the body's own line, so that tracing stays linear in time."""

Traced = TypeVar("Traced")


@dataclass
class Call:
    """A kernel function or macro that is being traced."""

    function: FunctionType
    cells: dict[str, CellType] = field(default_factory=dict)
    """One for each local name."""
    names: tuple[str, ...] = ()
    """Those in the statement that it has reached, with the statements inside that."""

    def is_shared(self, name: str) -> bool:
        """Whether a nested function may rebind a local name, which the rules for names would not see."""
        return name in self.cells and name in references(self.function.__code__).nonlocals


class Memos:
    """Changes that may prove harmless, such as the filling of a cache.

    They are if they do not happen twice, and the program is the same with them made from the start, as in a later
    iteration, and with them undone after each body, as where it never runs.
    """

    def __init__(self, *, undoes: bool = False) -> None:
        self.undoes = undoes
        self.changes: list[tuple[Callable[[], object], CompileError]] = []
        """The way to undo each, and the error for it if it is not harmless."""


def allowing_memos(trace: Callable[[Memos], Traced], is_same_program: Callable[[Traced, Traced], bool]) -> Traced:
    first = Memos()
    try:
        program = trace(first)
        if not first.changes:
            return program
        if is_same_program(program, trace(later := Memos())) and not later.changes:
            for undo, _ in reversed(first.changes):
                undo()
            if is_same_program(program, trace(Memos(undoes=True))):
                return program
    except (CompileError, AttributeError, TypeError):  # The last two are from a change that cannot be undone.
        if not first.changes:
            raise
    raise first.changes[0][1]


class Watch:
    """On one body, which is part of the statement that the last of `calls` has reached."""

    def __init__(self, calls: Sequence[Call]) -> None:
        def is_watched(name: str, cell: CellType) -> bool:
            return not any(call.cells.get(name) is cell and not call.is_shared(name) for call in calls)

        captures = Captures(with_effects=True, is_watched=is_watched)
        if calls:
            call = calls[-1]
            known = ChainMap(call.cells, closure_of(call.function))
            cells = {name: known[name] for name in call.names if name in known}
            captures.add(call.function, references(call.function.__code__).only(call.names), {}, cells)
        self._reads = captures.reads()
        self._locations: dict[Read, Location | None] = {}
        self._statements = 0

    def release(self, cell: CellType) -> None:
        """The name starts anew in this body."""
        self._reads = [read for read in self._reads if read.owner is not cell]

    def after_statement(self, here: Callable[[], Location | None]) -> None:
        self._statements += 1
        if self._statements <= _LOCATED_STATEMENTS:
            self._locations = {read: self._locations.get(read) or here() for read in self._changes()}

    def _changes(self) -> Iterator[Read]:
        return (read for read in self._reads if read.has_changed)

    def check(self, memos: Memos, here: Callable[[], Location | None]) -> None:
        for read in list(self._changes()):
            error = _traced_once(read, self._locations.get(read) or here())
            if (undo := _undoer(read)) is None:
                raise error
            memos.changes.append((undo, error))
            if memos.undoes:
                undo()


def _undoer(read: Read) -> Callable[[], object] | None:
    """Puts back the value that was read. There is no way to for an iterator or an array."""
    owner, old = read.owner, read.value
    if read.function in (mutable_results, len):
        return lambda: None  # Nothing can tell whether a result was cached, and a length follows the contents.
    if read.function is reads.attribute_count:
        added = list(vars(owner))[old:]
        return lambda: [vars(owner).pop(name, None) for name in added]
    if read.function is reads.contents and isinstance(owner, dict):
        return partial(_refill, owner, dict(zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True)))
    if read.function is reads.contents and isinstance(owner, list | set | deque):
        return partial(_refill, owner, old)
    if read.function is dict.get:
        return partial(owner.pop, read.keys[0], None) if old is MISSING else partial(owner.update, {read.keys[0]: old})
    if read.function in (getattr, reads.own_attribute):
        return partial(_restore_attribute, owner, read.keys[0], old)
    return None


def _refill(collection: Any, old: Any) -> None:
    collection.clear()
    (collection.update if isinstance(collection, dict | set) else collection.extend)(old)


def _restore_attribute(owner: Any, name: str, old: object) -> None:
    """Past any `__setattr__` of its own, as a dataclass may be frozen."""
    kind: Any = type if isinstance(owner, type) else object
    if old is not MISSING:
        kind.__setattr__(owner, name, old)
    elif name in getattr(owner, "__dict__", ()) or isinstance(owner, CellType):
        kind.__delattr__(owner, name)


def _traced_once(read: Read, location: Location | None) -> CompileError:
    if isinstance(read.owner, CellType) or (read.function is dict.get and read.label.isidentifier()):
        problem = f"`{read.label}`, which belongs to an outer scope, is updated inside a run-time loop or `if`"
    else:
        problem = f"`{read.label}`: a Python {type(read.owner).__name__} is updated inside a run-time loop or `if`"
    remedy = "Keep values that change at run time in a tile, or in T.alloc_var variables."
    return CompileError(f"{problem}, which traces once", remedy, location)
