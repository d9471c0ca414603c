"""The native code that runs a launch's blocks on several threads, in a Python process or in a C program.

Each worker starts with an equal run of consecutive blocks, which is what lets it reuse kept tiles, and helps the others
when that is done. The caller is worker 0, and never waits for a helper that has not started: it takes the offer back.

Workers poll between blocks and inside long loops, and all stop once a block has failed or the host interrupts.
"""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from tilewright.ir.dtypes import FLOAT64, INT32, INT64
from tilewright.targets.host import abi
from tilewright.targets.host.abi import ADDRESS, POOL, WORD, Helper, Pool, structure
from tilewright.targets.host.memory import HUGE_PAGE, PAGE, allocate, ask_for_huge_pages
from tilewright.targets.host.records import Record
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

HELPER_MAIN, WORK, CHECK = "tilewright_helper", "work", "check"

_Job = structure(
    "Job", task=ADDRESS, frame=ADDRESS, workers=WORD, grain=WORD, shares=ADDRESS, share_bytes=WORD, joined=WORD,
    finished=WORD, status=WORD, signals_checked=WORD,
)  # fmt: skip
_Share = structure("Share", next=WORD, stop=WORD, padding=ctypes.c_char * 104, job=ADDRESS, scratch=ADDRESS)
_Arena = structure("Arena", capacity=WORD)

_IDLE, _ASLEEP, _OFFERED, _WORKING = range(4)

_NS_PER_WORKER = 10_000  # Less work than this does not repay waking a thread.
_NS_OF_A_BRIEF_LAUNCH = 5_000  # This does not repay releasing the GIL.
_NS_PER_CLAIM, _NS_PER_CLAIM_ALONE = 5_000, 1_000_000
_SPINS_BEFORE_SLEEP = 400  # Each yields the CPU; together a few hundred microseconds.
_MAX_KEPT_ARENA = 128 << 20


class Host(ABC):
    """What the scheduler needs of the program around it. Each method emits code."""

    @abstractmethod
    def has_own_threads(self, code: Code) -> Val:
        """Whether the program has a pool, which then takes the place of the helpers."""

    @abstractmethod
    def run_on_own_threads(self, job: Record) -> None:
        """Have that pool call `WORK` with the job's address, and wait for every call to return."""

    @abstractmethod
    def start(self, helper: Record) -> None:
        """Give a helper its `alarm`, and a thread that runs `HELPER_MAIN` if one can be had."""

    @abstractmethod
    def sleep(self, alarm: Val) -> None: ...

    @abstractmethod
    def wake(self, alarm: Val) -> None: ...

    def limit_workers(self, workers: Val) -> Val:
        return workers

    def during_long_launch(self, code: Code) -> AbstractContextManager[None]:
        return nullcontext()

    def poll_outside_launch(self, code: Code) -> Val:
        return code.const(0, INT64)

    def interrupt(self, job: Record) -> None:
        """May set the status of a running job, which stops it."""
        return

    def after_last_block(self, job: Record) -> None:
        """A worker has run out of blocks, while others may still be in theirs."""
        return


def define_scheduler(module: Module, host: Host, *, has_huge_pages: bool) -> None:
    _define_plan(module, host)
    _define_check(module, host)
    _define_poll(module, host)
    _define_work(module, host)
    _define_helper(module, host)
    _define_dispatch(module, host)
    _define_take_arena(module, has_huge_pages)
    _define_run(module, host)


def thread_pool(code: Code) -> Record:
    return Record(Pool, code.address_of(POOL))


def nth_helper(number: Val) -> Record:
    return Record(Helper, thread_pool(number.code)["helpers"].offset(number * ctypes.sizeof(Helper)))


def offer(helper: Record, job: Val, host: Host) -> None:
    """A null job ends the helper's thread."""
    helper["job"] = job
    with job.code.when(helper.exchange("state", _OFFERED).eq(_ASLEEP)):
        host.wake(helper["alarm"])


def _whole(count: Val, highest: Val) -> Val:
    """A float as an integer from 1 to `highest`."""
    return count.min(2.0**62).max(1.0).to(INT64).min(highest).max(1)


def _define_plan(module: Module, host: Host) -> None:
    code = Code(module, abi.PLAN, [INT64, FLOAT64], INT64, exported=True)
    blocks, block_ns = code.args
    most = blocks.min(thread_pool(code)["threads"])
    code.finish(host.limit_workers(_whole(blocks.to(FLOAT64) * block_ns / _NS_PER_WORKER, most)))


def _share(job: Record, worker: Val) -> Record:
    return Record(_Share, job["shares"].offset(worker * job["share_bytes"]))


def microseconds(code: Code) -> Val:
    time = code.stack(16)
    code.call("gettimeofday", [time, code.const(0, POINTER)], INT32)
    return code.load(time, INT64) * 1_000_000 + code.load(time.offset(8), INT32).to(INT64)


def _define_check(module: Module, host: Host) -> None:
    """A job's status, after the host has had its chance to interrupt."""
    code = Code(module, CHECK, [POINTER], INT64)
    job = Record(_Job, code.args[0])
    host.interrupt(job)
    code.finish(job.acquire("status"))


def _define_poll(module: Module, host: Host) -> None:
    code = Code(module, abi.POLL, [POINTER], INT64, exported=True)
    (scratch,) = code.args
    with code.when(scratch.eq(0)):
        code.ret(host.poll_outside_launch(code))
    code.finish(code.call(CHECK, [Record(_Share, scratch.offset(-_Share.scratch.offset))["job"]], INT64))


def _define_work(module: Module, host: Host) -> None:
    """Join a job, and return when no block is left to start."""
    code = Code(module, WORK, [POINTER], None)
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
                code.exit_when(code.call(CHECK, [job.address], INT64).ne(0), claims.exit)
            stop = (first + job["grain"]).min(share["stop"])
            status = code.call(job["task"], [job["frame"], scratch, first, stop, is_fresh.get()], INT64)
            is_fresh.set(0)
            with code.when(status.ne(0)):
                job.exchange("status", status)
    with code.when(is_fresh.get().eq(0)):
        nothing = code.const(0, INT64)
        code.call(job["task"], [job["frame"], scratch, nothing, nothing, is_fresh.get()], INT64)
    host.after_last_block(job)
    code.finish()


def _define_helper(module: Module, host: Host) -> None:
    """The life of a thread in our own pool."""
    code = Code(module, HELPER_MAIN, [POINTER], None, exported=True)
    helper, spins = Record(Helper, code.args[0]), code.variable(code.const(0, INT64))
    with code.forever() as life:
        with code.when(helper.acquire("state").eq(_OFFERED)):
            with code.when(code.compare_and_swap(helper.at("state"), _OFFERED, _WORKING)):
                code.exit_when(helper["job"].eq(0), life.exit)
                code.call(WORK, [helper["job"]])
                helper.exchange("state", _IDLE)
            spins.set(0)
        spins.set(spins.get() + 1)
        code.call("sched_yield", [], INT32)
        code.exit_when(spins.get() < _SPINS_BEFORE_SLEEP, life.repeat)
        with code.when(code.compare_and_swap(helper.at("state"), _IDLE, _ASLEEP)):
            host.sleep(helper["alarm"])
        spins.set(0)
    code.finish()


def _define_dispatch(module: Module, host: Host) -> None:
    """Run a job on the program's threads or on the helpers; alone, if another caller has them."""
    code = Code(module, "dispatch", [POINTER], None)
    pool, job = thread_pool(code), Record(_Job, code.args[0])
    with code.when(job["workers"] > 1), code.when(code.compare_and_swap(pool.at("busy"), 0, 1)):
        with code.either(host.has_own_threads(code)) as (theirs, ours):
            with theirs:
                host.run_on_own_threads(job)
            with ours:
                _run_on_helpers(code, job, host)
        pool.exchange("busy", 0)
        code.ret()
    code.call(WORK, [job.address])
    code.finish()


def _run_on_helpers(code: Code, job: Record, host: Host) -> None:
    with code.count(job["workers"] - 1) as number:
        offered = nth_helper(number)
        with code.when(offered["alarm"].eq(0)):  # Its first job. If it fails to start, the offer is just taken back.
            host.start(offered)
        offer(offered, job.address, host)
    code.call(WORK, [job.address])
    with code.count(job["workers"] - 1) as number:
        offered = nth_helper(number)
        code.compare_and_swap(offered.at("state"), _OFFERED, _IDLE)
        with code.forever() as wait:
            code.exit_when(offered.acquire("state").ne(_WORKING), wait.exit)
            code.call("sched_yield", [], INT32)


def _define_take_arena(module: Module, has_huge_pages: bool) -> None:
    """Scratch memory of at least a given size: the last launch's if that will do, since its pages are warm."""
    code = Code(module, "take_arena", [INT64], POINTER)
    (size,), kept = code.args, thread_pool(code).exchange("arena", 0).to(POINTER)
    with code.when(kept.ne(0)):
        with code.when(Record(_Arena, kept)["capacity"] >= size):
            code.ret(kept)
        code.call("free", [kept])
    is_large = size >= HUGE_PAGE // 4
    alignment = code.select(is_large, code.const(HUGE_PAGE, INT64), PAGE)
    rounded = (size + alignment - 1) & -alignment
    fresh = allocate(code, rounded, alignment)
    with code.when(fresh.eq(0)):
        code.ret(0)
    if has_huge_pages:
        with code.when(is_large):
            ask_for_huge_pages(fresh, rounded)
    Record(_Arena, fresh)["capacity"] = rounded
    code.finish(fresh)


def _define_run(module: Module, host: Host) -> None:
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

    with code.either(blocks.to(FLOAT64) * block_ns >= _NS_OF_A_BRIEF_LAUNCH) as (long, brief):
        with long, host.during_long_launch(code):
            code.call("dispatch", [job.address])
        with brief:
            code.call(WORK, [job.address])

    with code.either(Record(_Arena, arena)["capacity"] <= _MAX_KEPT_ARENA) as (keep, drop):
        with keep:
            code.call("free", [thread_pool(code).exchange("arena", arena.to(INT64)).to(POINTER)])
        with drop:
            code.call("free", [arena])
    code.finish(job["status"])
