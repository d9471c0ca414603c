"""Gives a block the number of threads whose registers can hold its fragments.

    launch(threads=128):                      launch(threads=256):
        alloc fragment acc[256, 128]     →        alloc fragment acc[256, 128]

A thread can name only so many registers, so a small block cannot use all of a multiprocessor's. In a large one, each
thread's own needs leave few for fragments. Legal where nothing looks at the threads.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.liveness import Liveness
from tilewright.analysis.uniformity import uses_threads
from tilewright.ir import statements as s
from tilewright.ir.report import Report
from tilewright.ir.traversal import allocated
from tilewright.targets.gpu.context import Architecture
from tilewright.targets.gpu.shared_memory import tile_bytes

_THREAD_REGISTERS, _REGISTER_BYTES = 256, 4
_OTHER_REGISTERS = 48
"""For addresses, counters and a GEMM's operands."""


def resize_block(launch: s.Launch, architecture: Architecture, report: Report) -> s.Launch:
    """Blocks that wait for each other keep their size, as it decides how many are resident."""

    def capacity(threads: int) -> int:
        registers = min(_THREAD_REGISTERS, architecture.block_registers // threads)
        return threads * (registers - _OTHER_REGISTERS) * _REGISTER_BYTES

    threads, roomiest = architecture.whole_warps(launch.threads), architecture.block_registers // _THREAD_REGISTERS
    fragments = {tile for tile in allocated(launch.body) if tile.space == "fragment"}
    if sum(map(tile_bytes, fragments)) <= capacity(threads) or launch.has_waits or uses_threads(launch):
        return launch
    needed, asked = max(sum(map(tile_bytes, live)) for live in Liveness(launch.body, fragments).after.values()), threads
    while needed > capacity(threads) and threads != roomiest:
        threads = min(2 * threads, roomiest) if threads < roomiest else max(threads // 2, roomiest)
    if threads == asked:
        return launch
    text = (
        f"the registers of {launch.threads} threads cannot hold {needed:,} bytes of fragments, so {threads} threads do"
    )
    report.note(launch, "threads", text)
    return replace(launch, thread=replace(launch.thread, limits=(0, threads - 1)))
