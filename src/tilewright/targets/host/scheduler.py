"""The native code that runs a launch's blocks on several threads. `threads` owns the state that it works on.

Each worker starts with an equal run of consecutive blocks, which is what lets it reuse kept tiles, and helps the others
when that is done. The caller is worker 0, and never waits for a helper that has not started: it takes the offer back.

Workers poll between blocks and inside long loops. There the main thread runs Python's signal handlers now and then, and
all stop once a handler has raised or a block has failed.
"""

from __future__ import annotations

import ctypes
from typing import Any

from tilewright.ir.dtypes import FLOAT64, INT32, INT64, UINT64
from tilewright.targets.host import abi
from tilewright.targets.host.abi import ADDRESS, POOL, WORD, Helper, Pool, structure
from tilewright.targets.host.records import Record
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import POINTER, Val

HELPER_MAIN = "tilewright_helper"

_Job = structure(
    "Job", task=ADDRESS, frame=ADDRESS, workers=WORD, grain=WORD, shares=ADDRESS, share_bytes=WORD, joined=WORD,
    finished=WORD, status=WORD, signals_checked=WORD,
)  # fmt: skip
_Share = structure("Share", next=WORD, stop=WORD, padding=ctypes.c_char * 104, job=ADDRESS, scratch=ADDRESS)
_Arena = structure("Arena", capacity=WORD)

_IDLE, _ASLEEP, _OFFERED, _WORKING = range(4)

_NS_PER_WORKER = 10_000  # Less work than this does not repay waking a thread.
_NS_TO_RELEASE_GIL = 5_000
_NS_PER_CLAIM, _NS_PER_CLAIM_ALONE = 5_000, 1_000_000
_US_BETWEEN_SIGNAL_CHECKS = 100_000  # Each takes the GIL, which a busy Python thread keeps for 5 ms.
_SPINS_BEFORE_SLEEP = 400  # Each yields the CPU; together a few hundred microseconds.
_MAX_KEPT_ARENA = 128 << 20
_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14


def define_scheduler(module: Any, *, has_huge_pages: bool) -> None:
    _define_plan(module)
    _define_check(module)
    _define_poll(module)
    _define_print(module)
    _define_work(module)
    _define_helper(module)
    _define_dispatch(module)
    _define_take_arena(module, has_huge_pages)
    _define_run(module)


def _pool(code: Code) -> Record:
    return Record(Pool, code.address_of(POOL))


def _whole(count: Val, highest: Val) -> Val:
    """A float as an integer from 1 to `highest`."""
    return count.min(2.0**62).max(1.0).to(INT64).min(highest).max(1)


def _define_plan(module: Any) -> None:
    code = Code(module, abi.PLAN, [INT64, FLOAT64], INT64, exported=True)
    blocks, block_ns = code.args
    most = blocks.min(_pool(code)["threads"])
    workers = _whole(blocks.to(FLOAT64) * block_ns / _NS_PER_WORKER, most)
    with code.when((workers > 1) & _pool(code)["openmp"].ne(0)):
        code.ret(workers.min(_team_size(code)))
    code.finish(workers)


def _team_size(code: Code) -> Val:
    """The size of PyTorch's OpenMP team, if it has one: OpenMP restarts its threads whenever the size changes."""
    pool = _pool(code)
    theirs = code.call(pool["openmp_threads"], [], INT32).to(INT64)
    return code.select((theirs > 1) & pool["is_fixed"].eq(0), theirs, theirs.max(pool["threads"]))


def _share(job: Record, worker: Val) -> Record:
    return Record(_Share, job["shares"].offset(worker * job["share_bytes"]))


def _is_main_thread(code: Code) -> Val:
    return code.call("PyThread_get_thread_ident", [], INT64).eq(_pool(code)["main_thread"])


def microseconds(code: Code) -> Val:
    time = code.stack(16)
    code.call("gettimeofday", [time, code.const(0, POINTER)], INT32)
    return code.load(time, INT64) * 1_000_000 + code.load(time.offset(8), INT32).to(INT64)


def _define_check(module: Any) -> None:
    """A job's status, after any signals that are due have been handled."""
    code = Code(module, "check", [POINTER], INT64)
    job = Record(_Job, code.args[0])
    with code.when(job.acquire("status").eq(0) & _is_main_thread(code)):
        now = microseconds(code)
        job["signals_checked"] = code.select(job["signals_checked"].eq(0), now, job["signals_checked"])
        with code.when((now - job["signals_checked"]).to(UINT64) >= _US_BETWEEN_SIGNAL_CHECKS):
            job["signals_checked"], gil = now, code.call("PyGILState_Ensure", [], INT32)
            with code.when(code.call("PyErr_CheckSignals", [], INT32).ne(0)):
                job.exchange("status", abi.RAISED)
            code.call("PyGILState_Release", [gil])
    code.finish(job.acquire("status"))


def _define_poll(module: Any) -> None:
    code = Code(module, abi.POLL, [POINTER], INT64, exported=True)
    (scratch,) = code.args
    with code.when(scratch.eq(0)):
        code.ret(code.select(code.call("PyErr_CheckSignals", [], INT32).ne(0), code.const(abi.RAISED, INT64), 0))
    code.finish(code.call("check", [Record(_Share, scratch.offset(-_Share.scratch.offset))["job"]], INT64))


def _define_print(module: Any) -> None:
    """Printing is Python code, in which the main thread may meet a signal. Other threads have nobody to raise to."""
    code = Code(module, abi.PRINT, [POINTER, INT64, POINTER], INT64, exported=True)
    printer, statement, frame = code.args
    gil = code.call("PyGILState_Ensure", [], INT32)
    arguments = [printer, code.string("LL"), statement, frame.to(INT64)]
    answer = code.call("PyObject_CallFunction", arguments, POINTER, fixed=2)
    has_raised = answer.eq(0) & _is_main_thread(code)
    with code.when(answer.eq(0) & ~has_raised):
        code.call("PyErr_WriteUnraisable", [printer])
    code.call("Py_DecRef", [answer])
    code.call("PyGILState_Release", [gil])
    code.finish(code.select(has_raised, code.const(abi.RAISED, INT64), 0))


def _define_work(module: Any) -> None:
    """Join a job, and return when no block is left to start."""
    code = Code(module, "work", [POINTER], None)
    job = Record(_Job, code.args[0])
    worker, workers = code.atomic("add", job.at("joined"), code.const(1, INT64)), job["workers"]
    with code.when(worker >= workers):
        code.ret()
    scratch, is_fresh = _share(job, worker).at("scratch"), code.variable(code.const(1, INT64))
    with code.count(workers) as distance:
        share = _share(job, (worker + distance) % workers)
        with code.forever() as claims:
            first = code.atomic("add", share.at("next"), job["grain"])
            code.exit_when((first >= share["stop"]) | job.acquire("status").ne(0), claims.exit)
            with code.when(is_fresh.get().eq(0)):
                code.exit_when(code.call("check", [job.address], INT64).ne(0), claims.exit)
            stop = (first + job["grain"]).min(share["stop"])
            status = code.call(job["task"], [job["frame"], scratch, first, stop, is_fresh.get()], INT64)
            is_fresh.set(0)
            with code.when(status.ne(0)):
                job.exchange("status", status)
    with code.when(is_fresh.get().eq(0)):
        nothing = code.const(0, INT64)
        code.call(job["task"], [job["frame"], scratch, nothing, nothing, is_fresh.get()], INT64)
    code.atomic("add", job.at("finished"), code.const(1, INT64))
    with code.when((workers > 1) & _is_main_thread(code)), code.forever() as wait:  # Another's block may never end.
        code.exit_when(job.acquire("finished") >= job.acquire("joined").min(workers), wait.exit)
        code.call("check", [job.address], INT64)
        code.call("sched_yield", [], INT32)
    code.finish()


def _define_helper(module: Any) -> None:
    """The life of a thread in our own pool."""
    code = Code(module, HELPER_MAIN, [POINTER], None, exported=True)
    helper, spins = Record(Helper, code.args[0]), code.variable(code.const(0, INT64))
    with code.forever() as life:
        with code.when(helper.acquire("state").eq(_OFFERED)):
            with code.when(code.compare_and_swap(helper.at("state"), _OFFERED, _WORKING)):
                code.call("work", [helper["job"]])
                helper.exchange("state", _IDLE)
            spins.set(0)
        spins.set(spins.get() + 1)
        code.call("sched_yield", [], INT32)
        code.exit_when(spins.get() < _SPINS_BEFORE_SLEEP, life.repeat)
        with code.when(code.compare_and_swap(helper.at("state"), _IDLE, _ASLEEP)):
            code.call("PyThread_acquire_lock", [helper["alarm"], code.const(1, INT32)], INT32)
        spins.set(0)
    code.finish()


def _define_dispatch(module: Any) -> None:
    """Run a job on OpenMP's threads or on our own; alone, if another caller has them."""
    code = Code(module, "dispatch", [POINTER], None)
    pool, job = _pool(code), Record(_Job, code.args[0])
    with code.when(job["workers"] > 1), code.when(code.compare_and_swap(pool.at("busy"), 0, 1)):
        with code.either(pool["openmp"].ne(0)) as (shared, own):
            with shared:
                team = [_team_size(code).to(INT32), code.const(0, INT32)]
                code.call(pool["openmp"], [code.address_of("work"), job.address, *team])
            with own:
                _run_on_helpers(code, pool, job)
        pool.exchange("busy", 0)
        code.ret()
    code.call("work", [job.address])
    code.finish()


def _run_on_helpers(code: Code, pool: Record, job: Record) -> None:
    def helper(number: Val) -> Record:
        return Record(Helper, pool["helpers"].offset(number * ctypes.sizeof(Helper)))

    with code.count(job["workers"] - 1) as number:
        offered = helper(number)
        offered["job"] = job.address
        with code.when(offered["alarm"].eq(0)):  # Its first job. If it fails to start, the offer is just taken back.
            offered["alarm"] = code.call("PyThread_allocate_lock", [], POINTER)
            code.call("PyThread_acquire_lock", [offered["alarm"], code.const(1, INT32)], INT32)
            code.call("PyThread_start_new_thread", [code.address_of(HELPER_MAIN), offered.address], INT64)
        with code.when(offered.exchange("state", _OFFERED).eq(_ASLEEP)):
            code.call("PyThread_release_lock", [offered["alarm"]])
    code.call("work", [job.address])
    with code.count(job["workers"] - 1) as number:
        offered = helper(number)
        code.compare_and_swap(offered.at("state"), _OFFERED, _IDLE)
        with code.forever() as wait:
            code.exit_when(offered.acquire("state").ne(_WORKING), wait.exit)
            code.call("sched_yield", [], INT32)


def _define_take_arena(module: Any, has_huge_pages: bool) -> None:
    """Scratch memory of at least a given size: the last launch's if that will do, since its pages are warm."""
    code = Code(module, "take_arena", [INT64], POINTER)
    (size,), kept = code.args, _pool(code).exchange("arena", 0).to(POINTER)
    with code.when(kept.ne(0)):
        with code.when(Record(_Arena, kept)["capacity"] >= size):
            code.ret(kept)
        code.call("free", [kept])
    is_large, slot = size >= _HUGE_PAGE // 4, code.stack(8)
    alignment = code.select(is_large, code.const(_HUGE_PAGE, INT64), 4096)
    rounded = (size + alignment - 1) & -alignment
    with code.when(code.call("posix_memalign", [slot, alignment, rounded], INT32).ne(0)):
        code.ret(0)
    fresh = code.load(slot, POINTER)
    if has_huge_pages:
        with code.when(is_large):
            code.call("madvise", [fresh, rounded, code.const(_MADV_HUGEPAGE, INT32)], INT32)
    Record(_Arena, fresh)["capacity"] = rounded
    code.finish(fresh)


def _define_run(module: Any) -> None:
    code = Code(module, abi.RUN, [POINTER, POINTER, INT64, FLOAT64, INT64, INT64], INT64, exported=True)
    task, frame, blocks, block_ns, workers, scratch_bytes = code.args
    with code.when(blocks.eq(0)):
        code.ret(0)
    header, share_bytes = 128, scratch_bytes + _Share.scratch.offset
    arena = code.call("take_arena", [header + workers * share_bytes], POINTER)
    with code.when(arena.eq(0)):
        code.ret(abi.OUT_OF_MEMORY)

    job = Record(_Job, code.stack(ctypes.sizeof(_Job)))
    each, extra = blocks // workers, blocks % workers
    job["task"], job["frame"], job["workers"] = task, frame, workers
    job["joined"] = job["finished"] = job["status"] = job["signals_checked"] = 0
    job["shares"], job["share_bytes"] = arena.offset(header), share_bytes
    job["grain"] = code.select(
        workers > 1, _whole(_NS_PER_CLAIM / block_ns, each // 4), _whole(_NS_PER_CLAIM_ALONE / block_ns, blocks)
    )
    with code.count(workers) as worker:
        share = _share(job, worker)
        share["job"] = job.address
        share["next"], share["stop"] = (number * each + number.min(extra) for number in (worker, worker + 1))

    with code.either(blocks.to(FLOAT64) * block_ns >= _NS_TO_RELEASE_GIL) as (long, brief):
        with long:
            thread_state = code.call("PyEval_SaveThread", [], POINTER)
            code.call("dispatch", [job.address])
            code.call("PyEval_RestoreThread", [thread_state])
        with brief:
            code.call("work", [job.address])

    with code.either(Record(_Arena, arena)["capacity"] <= _MAX_KEPT_ARENA) as (keep, drop):
        with keep:
            code.call("free", [_pool(code).exchange("arena", arena.to(INT64)).to(POINTER)])
        with drop:
            code.call("free", [arena])
    code.finish(job["status"])
