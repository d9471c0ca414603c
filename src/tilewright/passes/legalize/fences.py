"""Moves the order that a launch's memory fences give into the accesses to its flags and counters.

    data[b] <- x                    data[b] <- x
    fence                  →        atomic_store(flag[b], 1, seq_cst)
    flag[b] <- 1

A fence orders two threads only through an element that one writes and the other reads atomically or in a spin-wait.
So it is enough that the stores and atomics on such a tensor are sequentially consistent, wherever the fences stood.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.waits import waits_between_blocks
from tilewright.ir.statements import Atomic, Launch, Stmt, Store
from tilewright.ir.traversal import rewrite_statements, walk
from tilewright.passes.legalize.annotations import Annotations


def lower_fences(launch: Launch, annotations: Annotations) -> Launch:
    if launch.thread not in annotations.fenced:
        return launch
    signals = {stmt.buffer.memory for stmt in walk(launch.body) if isinstance(stmt, Atomic) and stmt.var}
    signals.update(*(wait.buffers for wait in waits_between_blocks(launch).values()))

    def ordered(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Atomic | Store) or stmt.buffer.memory not in signals or stmt.buffer.space != "global":
            return stmt
        if isinstance(stmt, Store):
            return Atomic("store", stmt.buffer, stmt.indices, stmt.value, order="seq_cst", location=stmt.location)
        return replace(stmt, order="seq_cst")

    return replace(launch, body=rewrite_statements(launch.body, lambda stmt: [ordered(stmt)]))
