"""The scheduler's part in a C program: POSIX threads, the application's pool, settings, `fork` and unloading."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import FLOAT64, INT8, INT32, INT64
from tilewright.targets.host import abi
from tilewright.targets.host.abi import ADDRESS, MAX_THREADS, WORD, Helper, Pool, structure
from tilewright.targets.host.export.cores import MASK_BYTES, define_cpu_quota, process_affinity, usable_cores
from tilewright.targets.host.export.errors import LAST_ERROR, Failure, define_last_error, fail
from tilewright.targets.host.memory import clear, define_variable
from tilewright.targets.host.records import Record
from tilewright.targets.host.scheduler import HELPER_MAIN, WORK, Host, define_scheduler, nth_helper, offer, thread_pool
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

PREPARE = "tilewright_prepare"
_SET_THREAD_POOL, _CHOSEN_POOL = "tilewright_set_thread_pool", "tilewright_chosen_pool"
STABLE = (LAST_ERROR, _SET_THREAD_POOL, _CHOSEN_POOL)
"""The symbols that kernels of every release share, so that none may change its meaning or its layout."""

_ChosenPool = structure("ChosenPool", run=ADDRESS, context=ADDRESS, threads=WORD)
_Process = structure("Process", default_threads=WORD, registration=WORD)
"""`default_threads` is zero until the settings have been read. `registration` is a `pthread_once_t`."""
_Thread = structure("Thread", semaphore=ctypes.c_char * 64, id=WORD)
"""A helper's alarm, which lies in its padding. `id` is zero if the thread could not be started."""

_SIG_SETMASK, _SIGNAL_SET_BYTES = 2, 128
_FAULTS = (4, 5, 7, 8, 11)  # Linux's SIGILL, SIGTRAP, SIGBUS, SIGFPE and SIGSEGV.


class _Posix(Host):
    def has_own_threads(self, code: Code) -> Val:
        return _chosen_pool(code)["run"].ne(0)

    def run_on_own_threads(self, job: Record) -> None:
        code = job.address.code
        pool = _chosen_pool(code)
        code.call(pool["run"], [pool["context"], code.address_of(WORK), job.address, job["workers"].to(INT32)])
        with code.when(job["joined"].eq(0)):  # A pool that is full or shutting down may have run nothing.
            code.call(WORK, [job.address])

    def start(self, helper: Record) -> None:
        code, thread = helper.address.code, Record(_Thread, helper.at("padding"))
        helper["alarm"] = thread.address
        code.call("sem_init", [thread.address, code.const(0, INT32), code.const(0, INT32)], INT32)
        arguments = [thread.at("id"), code.const(0, POINTER), code.address_of("thread_main"), helper.address]
        with _signals_blocked(code), code.when(code.call("pthread_create", arguments, INT32).ne(0)):
            thread["id"] = 0

    def sleep(self, alarm: Val) -> None:
        with alarm.code.forever() as attempts:  # A signal may interrupt the wait.
            alarm.code.exit_when(alarm.code.call("sem_wait", [alarm], INT32).eq(0), attempts.exit)

    def wake(self, alarm: Val) -> None:
        alarm.code.call("sem_post", [alarm], INT32)


def define_runtime(module: Module) -> None:
    """All that exported kernels share."""
    sizes = {abi.POOL: ctypes.sizeof(Pool), abi.PATIENCE: 8, abi.LOCKS: abi.LOCK_COUNT * abi.LOCK_BYTES}
    for name, size in (sizes | {_CHOSEN_POOL: ctypes.sizeof(_ChosenPool)}).items():
        define_variable(module, name, size, kind="")
    define_variable(module, "helpers", MAX_THREADS * ctypes.sizeof(Helper))
    define_variable(module, "process", ctypes.sizeof(_Process))
    define_last_error(module)
    define_cpu_quota(module)
    thread_main = Code(module, "thread_main", [POINTER], POINTER)  # It and the scheduler refer to each other.
    define_scheduler(module, _Posix(), has_huge_pages=True)
    _finish_thread_main(thread_main)
    _define_set_thread_pool(module)
    _define_prepare(module)


def _chosen_pool(code: Code) -> Record:
    return Record(_ChosenPool, code.address_of(_CHOSEN_POOL))


def _process(code: Code) -> Record:
    return Record(_Process, code.address_of("process"))


@contextmanager
def _signals_blocked(code: Code) -> Iterator[None]:
    """A thread that starts meanwhile will take none of the application's signals, except for its own faults."""
    blocked, before, how = code.stack(_SIGNAL_SET_BYTES), code.stack(_SIGNAL_SET_BYTES), code.const(_SIG_SETMASK, INT32)
    code.call("sigfillset", [blocked], INT32)
    for number in _FAULTS:
        code.call("sigdelset", [blocked, code.const(number, INT32)], INT32)
    code.call("pthread_sigmask", [how, blocked, before], INT32)
    yield
    code.call("pthread_sigmask", [how, before, code.const(0, POINTER)], INT32)


def _finish_thread_main(code: Code) -> None:
    """A helper runs on any of the process's cores, even if the thread that started it is pinned."""
    mask, is_known = process_affinity(code)
    with code.when(is_known):
        code.call("sched_setaffinity", [code.const(0, INT32), code.const(MASK_BYTES, INT64), mask], INT32)
    code.call(HELPER_MAIN, code.args)
    code.finish(0)


def _define_set_thread_pool(module: Module) -> None:
    code = Code(module, _SET_THREAD_POOL, [POINTER, POINTER, INT32], None, exported=True)
    pool = _chosen_pool(code)
    pool["run"], pool["context"], pool["threads"] = code.args[0], code.args[1], code.args[2].to(INT64)
    code.finish()


def _define_prepare(module: Module) -> None:
    """Comes before each call, and gives zero or a `Failure`. Threads that race to be first find the same settings."""
    register = _define_register(module)
    code = Code(module, PREPARE, [], INT32, exported=True)
    process, pool = _process(code), thread_pool(code)
    with code.when(process.acquire("default_threads").eq(0), likely=False):
        code.call("pthread_once", [process.at("registration"), code.address_of(register)], INT32)
        code.store(_patience(code), code.address_of(abi.PATIENCE))
        process.exchange("default_threads", _default_threads(code))
    chosen = _chosen_pool(code)["threads"]
    threads = code.select(chosen > 0, chosen, process["default_threads"]).min(MAX_THREADS)
    with code.when(pool["threads"].ne(threads), likely=False):
        pool["threads"] = threads
    code.finish(0)


def _default_threads(code: Code) -> Val:
    threads, name = code.variable(usable_cores(code)), "TILEWRIGHT_NUM_THREADS"
    with _setting(code, name) as (text, number):
        is_valid = (number >= 1) & (number <= MAX_THREADS)
        threads.set(code.select(is_valid, number, 0).to(INT64))
        with code.when(~is_valid | threads.get().to(FLOAT64).ne(number)):
            fail(code, Failure.DEVICE_ERROR, f"{name} must be a number from 1 to {MAX_THREADS}, not '", text, "'")
    return threads.get()


def _patience(code: Code) -> Val:
    seconds, name = code.variable(code.const(abi.DEADLOCK_SECONDS, FLOAT64)), "TILEWRIGHT_DEADLOCK_SECONDS"
    with _setting(code, name) as (text, number):
        with code.when(~(number > 0)):
            fail(code, Failure.DEVICE_ERROR, f"{name} must be a positive number or inf, not '", text, "'")
        seconds.set(number)
    return (seconds.get() * 1e6).min(2.0**62).to(INT64)


@contextmanager
def _setting(code: Code, name: str) -> Iterator[tuple[Val, Val]]:
    """Where an environment variable is not blank: its text, and the number that it is, or else zero."""

    def is_blank(text: Val) -> Val:
        return code.load(text.offset(code.call("strspn", [text, code.string(" \t\r\n")], INT64)), INT8).eq(0)

    text, end = code.call("getenv", [code.string(name)], POINTER), code.stack(8)
    with code.when(text.ne(0)), code.when(~is_blank(text)):
        number = code.call("strtod", [text, end], FLOAT64)
        yield text, code.select(is_blank(code.load(end, POINTER)), number, 0)


def _define_register(module: Module) -> str:
    after_fork, at_exit = _define_after_fork(module), _define_at_exit(module)
    code = Code(module, "register", [], None)
    thread_pool(code)["helpers"], nothing = code.address_of("helpers"), code.const(0, POINTER)
    code.call("pthread_atfork", [nothing, nothing, code.address_of(after_fork)], INT32)
    code.call("atexit", [code.address_of(at_exit)], INT32)
    return code.finish()


def _define_after_fork(module: Module) -> str:
    """The other threads are gone, the application's too. A child often sets its affinity next, so it counts later."""
    code = Code(module, "after_fork", [], None)
    with _retiring_helpers(code):
        pass
    clear(code.address_of(abi.LOCKS), abi.LOCK_COUNT * abi.LOCK_BYTES)
    thread_pool(code)["busy"] = _process(code)["default_threads"] = _chosen_pool(code)["run"] = 0
    return code.finish()


def _define_at_exit(module: Module) -> str:
    """This also runs when a shared library is unloaded, after which no thread may be left in its code."""
    code = Code(module, "at_exit", [], None)
    pool = thread_pool(code)
    with code.when(code.compare_and_swap(pool.at("busy"), 0, 1)):
        with _retiring_helpers(code) as helper, code.when((thread := Record(_Thread, helper["alarm"])["id"]).ne(0)):
            offer(helper, code.const(0, POINTER), _Posix())
            code.call("pthread_join", [thread, code.const(0, POINTER)], INT32)
        code.call("free", [pool.exchange("arena", 0).to(POINTER)])
        pool.exchange("busy", 0)
    return code.finish()


@contextmanager
def _retiring_helpers(code: Code) -> Iterator[Record]:
    """A loop over the helpers that have had a job, after which each is as if it never had."""
    with code.counted(MAX_THREADS) as (number, loop):
        helper = nth_helper(number)
        code.exit_when(helper["alarm"].eq(0), loop.exit)
        yield helper
        clear(helper.address, ctypes.sizeof(Helper))
