"""Refuses a change of Python's state in the body of a run-time loop or branch, which is traced once.

The state that the body can reach is noted when it opens, and compared when it closes. So it does not matter what makes
the change, and state that is born in the body, or is put back by its end, may change freely.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any, TypeVar

from tilewright.errors import CompileError
from tilewright.frontend import reads
from tilewright.frontend.captures import Captures
from tilewright.frontend.reads import MISSING, Read, closure_of, is_same
from tilewright.frontend.references import references
from tilewright.location import Location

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
    """The changes that only fill a gap: a new key, or a value in place of None.

    They are harmless if the program is the same with the gaps filled from the start, as in a later iteration, and with
    them empty again after each body, as where it never runs.
    """

    def __init__(self, *, forgets: bool = False) -> None:
        self.forgets = forgets
        self.filled: list[tuple[Callable[[], object], CompileError]] = []
        """The way to empty each, and the error for it if it proves not to be harmless."""


def allowing_memos(trace: Callable[[Memos], Traced], is_same_program: Callable[[Traced, Traced], bool]) -> Traced:
    program = trace(first := Memos())
    if not first.filled:
        return program
    error = first.filled[0][1]
    try:
        is_harmless = is_same_program(program, trace(later := Memos())) and not later.filled
        for empty, _ in reversed(first.filled):
            empty()
        is_harmless = is_harmless and is_same_program(program, trace(Memos(forgets=True)))
    except CompileError:
        raise error from None
    if not is_harmless:
        raise error
    return program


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
            if (empty := _emptier(read)) is None:
                raise error
            memos.filled.append((empty, error))
            if memos.forgets:
                empty()


def _emptier(read: Read) -> Callable[[], object] | None:
    """The way to undo a change, if it only filled a gap."""
    owner, old = read.owner, read.value
    if read.function is reads.attribute_count and read.again() > old:
        return _truncator(vars(owner), old)
    if read.function is reads.contents and isinstance(owner, dict):
        count, size, new = len(old) // 2, len(owner), read.again()
        return _truncator(owner, count) if is_same(old, new[:count] + new[size : size + count]) else None
    if old is not None and old is not MISSING:
        return None
    if read.function is dict.get:
        return lambda: owner.pop(read.keys[0], None) if old is MISSING else owner.update({read.keys[0]: None})
    if read.function is getattr and old is None:
        assign: Any = setattr if isinstance(owner, type) else object.__setattr__  # A dataclass may be frozen.
        return lambda: assign(owner, *read.keys, None)
    if read.function in (getattr, reads.own_attribute) and read.keys[0] in getattr(owner, "__dict__", ()):
        return None if isinstance(owner, type) else lambda: vars(owner).pop(read.keys[0], None)
    return None


def _truncator(table: dict[Any, Any], count: int) -> Callable[[], object]:
    added = list(table)[count:]
    return lambda: [table.pop(key, None) for key in added]


def _traced_once(read: Read, location: Location | None) -> CompileError:
    if isinstance(read.owner, CellType) or (read.function is dict.get and read.label.isidentifier()):
        problem = f"`{read.label}`, which belongs to an outer scope, is updated inside a run-time loop or `if`"
    else:
        problem = f"`{read.label}`: a Python {type(read.owner).__name__} is updated inside a run-time loop or `if`"
    remedy = "Keep values that change at run time in a tile, or in T.alloc_var variables."
    return CompileError(f"{problem}, which traces once", remedy, location)
