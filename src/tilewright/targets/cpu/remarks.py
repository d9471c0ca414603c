"""What `explain()` says about the CPU's code."""

from __future__ import annotations

from collections import Counter
from functools import reduce

from tilewright.analysis.cost import figure
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_read, regions_touched
from tilewright.ir.expressions import CachePolicy, Var
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.traversal import allocated, bound_variables, walk
from tilewright.targets.cpu.atomics import takes_lock
from tilewright.targets.cpu.lanes import LaneEvaluator, Scope
from tilewright.targets.cpu.layout import PackedTile, ThreadTile, tile_bytes
from tilewright.targets.cpu.narrow import is_code_book
from tilewright.targets.cpu.patterns import lane_patterns
from tilewright.targets.cpu.vectorize import is_strided


def on_hints(function: s.Function, schedule: Schedule, report: Report) -> s.Function:
    """Report what was asked for and means nothing to a CPU."""
    for stmt in walk(function.body):
        if isinstance(stmt, s.Launch) and schedule.instruction_order != "auto":
            report.note(stmt, "ignored", "`instruction_order`: a CPU orders its instructions as it runs them")
        if isinstance(stmt, s.Gemm) and schedule.tf32:
            report.note(stmt, "ignored", "`tf32`: a CPU multiplies in full precision")
        for regions, honoured in ((regions_read(stmt), ("ca",)), (stmt.writes, ("ca", "cs"))):
            for box in regions:
                if box.cache and not box.cache.is_automatic and box.cache.operator not in honoured:
                    text = (
                        f"{box.cache.operator} on {box.buffer.name} cannot be honoured: a CPU caches it at all levels"
                    )
                    report.note(stmt, "ignored", text)
    return function


def on_memory(function: s.Function, report: Report) -> s.Function:
    for launch in walk(function.body):
        if isinstance(launch, s.Launch):
            for name, block in (("tile_bytes_per_block", launch.body), ("kept_bytes_per_thread", launch.setup)):
                sizes = [tile_bytes(tile) for tile in allocated(block) if tile.is_tile]
                if sizes or block is launch.body:
                    report.measure(launch, **{name: figure(reduce(build.add, sizes, build.index(0)))})
    return function


def on_loop(loop: s.Parallel, var: Var | None, scope: Scope, report: Report) -> None:
    if var is None:
        if not any(isinstance(stmt, s.Parallel) for stmt in walk(loop.body)):
            report.warn(
                loop,
                "scalar",
                "not vectorised: it prints, waits or has raw tensors, or its iterations take different paths "
                "through a loop that gathers or has atomics",
                "Give the inner loops the same bounds in every iteration, with an `if` inside for `while` or `break`.",
            )
        return
    along = "" if var.name[:1] == "x" and var.name[1:].isdigit() else f" along {var.name}"
    lanes, most = scope.lanes_for(extent := dict(loop.counters)[var]), scope.facts.interval(extent)[1]
    report.note(loop, "vectorised", f"{lanes} lanes{along}")
    inner, facts = bound_variables(loop.body), scope.facts.counting(loop.counters)
    stores = Counter(region.buffer for stmt in walk(loop.body) for region in stmt.writes)
    filled = {buffer for buffer, count in stores.items() if count > 1}
    for stmt in walk(loop.body):
        is_packing = any(isinstance(box.buffer, PackedTile) for box in stmt.writes)
        if is_packing or not (stmt.location or loop.location):  # The compiler's own work has no remedy.
            continue
        if isinstance(stmt, s.Atomic) and stmt.buffer.space == "global" and stmt.location and scope.is_concurrent:
            is_scattered = any(index.loads or index.variables & inner for index in stmt.indices)
            moves = any(var in index.variables for index in stmt.indices)
            is_row = moves and isinstance(stmt.op, Op) and takes_lock(stmt) and not stmt.var
            if most > lanes and (moves or is_scattered) and not (is_row and not is_strided(stmt.writes[0], var, lanes)):
                text = f"each element of {stmt.buffer.name} is updated by a locked instruction of its own"
                report.warn(stmt, "atomic", text, "Give each element to one block, and update it plainly.")
        for element in () if isinstance(stmt, s.Atomic) else regions_touched(stmt):
            is_permuted = lane_patterns(element, var, lanes, most) and (
                element not in stmt.writes or element.buffer in filled
            )
            is_looked_up = element not in stmt.writes and is_code_book(
                element.buffer, element.origin, facts.interval, scope.isa
            )
            is_own = isinstance(element.buffer, PackedTile | ThreadTile)
            if is_strided(element, var, lanes) and not (is_permuted or is_looked_up or is_own):
                report.warn(
                    stmt if stmt.location else loop,
                    "strided",
                    f"{element.buffer.name} is accessed an element at a time: the lanes are not neighbours in it",
                    "Run a T.Parallel index along its contiguous axis. If a stride is always 1, declare it so.",
                )


def on_transpose(copy: s.Copy, report: Report) -> None:
    if copy.target.cache == CachePolicy("cs"):
        report.note(copy, "ignored", f"cs on {copy.target.buffer.name} cannot be honoured: a transpose does not stream")
    if not isinstance(copy.target.buffer, PackedTile):
        report.warn(
            copy,
            "transpose",
            f"{copy.source.buffer.name} is transposed in registers on its way to {copy.target.buffer.name}",
            "Unless that is the aim, give both one layout.",
        )


def on_store(store: s.Store, evaluator: LaneEvaluator, report: Report) -> None:
    if not store.cache or store.cache.operator != "cs":
        return
    streams, name = evaluator.streams(store.writes[0]), store.buffer.name
    if streams is not build.FALSE:
        when = "" if streams is build.TRUE else f", if it has over {evaluator.scope.isa.last_cache_bytes >> 20} MB"
        report.note(store, "streamed", f"whole, aligned vectors go to {name} by non-temporal stores{when}")
    elif store.cache.is_automatic:
        report.note(store, "not streamed", f"{name} fits the cache, or is written in short runs")
    else:
        report.note(store, "ignored", f"cs on {name} cannot be honoured: only a vector of 16 bytes or more can stream")
