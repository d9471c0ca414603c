"""Checks the IR's invariants. It runs on every traced program, and with TILEWRIGHT_VERIFY_IR after every pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.errors import CompileError
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.effects import buffers_read, buffers_written, regions_touched
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.traversal import allocated, blocks, bound_variables, expressions, operands, used_variables

_Name = Var | Buffer


def verify(function: s.Function) -> None:
    _verify_block(function.body, dict.fromkeys([*function.params, *function.scratch, *function.sizes, s.MAX_WORKERS]))


def _verify_block(block: s.Block, visible: dict[_Name, None]) -> None:
    """Check a block, adding to `visible` what it binds."""
    for stmt in block:
        regions = regions_touched(stmt)
        used: set[_Name] = {region.buffer.memory for region in regions}
        used.update(var for expr in expressions(stmt) for var in expr.variables)
        if missing := sorted(name.name for name in used if name not in visible):
            raise CompileError(
                f"`{missing[0]}` is used where it has no value",
                "A value or tile ends with the loop, run-time `if` or T.Kernel that made it: to carry a scalar out, "
                "store it in a T.alloc_var made outside. A T.dynamic size must appear in some parameter's shape.",
                stmt.location,
            )
        for problem in _broken_invariants(stmt, regions):
            raise CompileError(f"internal error: {problem}", "Please report this kernel.", stmt.location)
        counters = [var for var, _ in stmt.counters]
        if isinstance(stmt, s.Launch):
            with _scope(visible, [*counters, stmt.thread]):
                _verify_block(s.Block([*stmt.setup, *stmt.body, *(stmt.teardown or ())]), visible)
        else:
            counters += [stmt.thread] if isinstance(stmt, Role) and stmt.thread else []
            for nested in blocks(stmt):
                with _scope(visible, counters):
                    _verify_block(nested, visible)
        if name := stmt.buffer if isinstance(stmt, s.Declaration) else stmt.binds:
            visible[name] = None


@contextmanager
def _scope(visible: dict[_Name, None], bound: Iterable[_Name]) -> Iterator[None]:
    count = len(visible)
    visible.update(dict.fromkeys(bound))
    yield
    while len(visible) > count:
        visible.popitem()


def _broken_invariants(stmt: s.Stmt, regions: Sequence[s.Region]) -> Iterator[str]:
    for region in regions:
        if len(region.origin) != len(region.buffer.shape) or len(set(region.axes)) != len(region.shape):
            yield f"an access to {region.buffer.name} has the wrong rank"
        if any(expr.dtype is not INDEX for expr in (*region.origin, *region.shape)):
            yield f"an index into {region.buffer.name} has the wrong type"
    if not isinstance(stmt, s.Declaration | s.Prefetch):
        for buffer in set(_named_buffers(tuple(operands(stmt).values()))).difference(
            region.buffer for region in regions
        ):
            yield f"a {type(stmt).__name__} declares no effect on {buffer.name}"
    if isinstance(stmt, s.Pipeline):
        yield from _unsafe_producers(stmt)
    boxes = (*stmt.reads, *stmt.writes) if isinstance(stmt, s.TileOp) else ()
    geometry = [*(extent for _, extent in stmt.counters), *(e for box in boxes for e in (*box.origin, *box.shape))]
    if any(expr.loads or expr.dtype is not INDEX for expr in geometry):
        yield "an extent or origin is not a plain index"
    match stmt:
        case s.Binding(var=holder) | s.Store(buffer=holder) | s.Update(buffer=holder) if (
            holder.dtype is not stmt.value.dtype
        ):
            yield f"{holder.name} is given a {stmt.value.dtype}"
        case s.Fill() if stmt.target.buffer.dtype is not stmt.value.dtype:
            yield "a fill's value has the wrong type"
        case s.If() | s.While() | s.Assert() if stmt.condition.dtype is not BOOL:
            yield "a condition is not boolean"
        case s.Copy() | s.Scan() if stmt.source.shape != stmt.target.shape:
            yield "a copy's shapes differ"
        case s.Gemm() if (*stmt.a.shape, *stmt.c.shape[1:]) != (*stmt.c.shape[:1], *stmt.b.shape):
            yield "a GEMM's shapes differ"
        case s.Reduce() if stmt.source.shape[:-1] != stmt.target.shape:
            yield "a reduction's shapes differ"


def _named_buffers(part: object) -> Iterator[Buffer]:
    if isinstance(part, Buffer | s.Region):
        yield part if isinstance(part, Buffer) else part.buffer
    elif type(part) is tuple:
        for item in part:
            yield from _named_buffers(item)


def _unsafe_producers(pipeline: s.Pipeline) -> Iterator[str]:
    for tile in buffers_written(pipeline.producer).difference(allocated(pipeline.body)):
        yield f"a producer writes {tile.name}, which outlives its iteration"
    rest = [stmt for stmt in pipeline.body if not isinstance(stmt, s.Producer)]
    for var in used_variables(pipeline.producer) & bound_variables(rest):
        yield f"a producer uses {var.name}, which its loop binds"
    for buffer in (buffers_read(pipeline.producer) & buffers_written(rest)).difference(allocated(pipeline.body)):
        if buffer.space != "global":
            yield f"a producer reads {buffer.name}, which its loop writes"
