"""What a kernel's author has said of its buffers and loops that legalisation uses up, and so the IR need not hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tilewright.analysis.facts import Facts
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.operators import Op

ThreadLayout = Callable[[Sequence[Expr], Expr], Expr]
"""Given an index and a thread's number, the condition that the thread holds that element."""


@dataclass
class Annotations:
    facts: Facts = field(default_factory=Facts)
    """The extent of every counter."""
    reducers: dict[Buffer, Op] = field(default_factory=dict)
    owners: dict[Buffer, ThreadLayout] = field(default_factory=dict)
    loop_owners: dict[Var, ThreadLayout] = field(default_factory=dict)
    """Layouts given to T.Parallel loops, by their first variable."""
    specialized: set[Var] = field(default_factory=set)
    """The thread's variable of each launch that names its roles with T.ws."""
    fenced: set[Var] = field(default_factory=set)
    """The thread's variable of each launch that has a memory fence."""
    leaders: dict[Var, Literal["warp", "role"]] = field(default_factory=dict)
    """Conditions that are to hold in the first thread, of each warp or of all, that gets to where they are bound."""
    copying_loops: set[Var] = field(default_factory=set)
    """The first variable of each T.Parallel that stands for a copy or a fill."""
