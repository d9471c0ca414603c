"""What a compiled kernel and the runtime agree on.

A kernel's object exports one function, and imports four, besides `i64 threads`, the most that a launch may use, and
`printer`, the Python function that prints:

    i64 entry(ptr frame)
    i64 print(ptr printer, i64 statement, ptr frame)        the values, widened to 64 bits
    i64 poll(ptr scratch)                                   whether to stop; outside a launch, `scratch` is null
    i64 plan(i64 blocks, double block_ns)                   the number of workers to use
    i64 run(ptr task, ptr frame, i64 blocks, double block_ns, i64 workers, i64 scratch_bytes)

`run` calls `i64 task(ptr frame, ptr scratch, i64 first, i64 stop, i64 is_fresh)` for ranges of blocks, with `is_fresh`
set on a worker's first call. A frame has one 8-byte slot for each name: a tensor's address, or a scalar in its working
type. Every result is a status: zero, a failed assertion's number, `OUT_OF_MEMORY`, or `RAISED` where a Python
exception is set.
"""

from __future__ import annotations

from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Function

ENTRY, PRINT, PLAN, RUN = "tilewright_entry", "tilewright_print", "tilewright_plan", "tilewright_run"
POLL, PRINTER, THREADS = "tilewright_poll", "tilewright_printer", "tilewright_threads"
OUT_OF_MEMORY, RAISED = -1, -4

Name = Buffer | Var


def entry_names(function: Function) -> list[Name]:
    return [*function.params, *function.scratch, *function.sizes]
