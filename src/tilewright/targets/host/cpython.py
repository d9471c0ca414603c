"""The scheduler's part in a Python process: the GIL, signal handlers, printing, and PyTorch's OpenMP threads.

`runtime/cpu/threads.py` owns the state that it works on. The main thread runs Python's signal handlers now and then
as it polls, and the launch stops if one raises.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.ir.dtypes import INT32, INT64, UINT64
from tilewright.targets.host import abi
from tilewright.targets.host.records import Record
from tilewright.targets.host.scheduler import CHECK, HELPER_MAIN, WORK, Host, microseconds, thread_pool
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

_US_BETWEEN_SIGNAL_CHECKS = 100_000  # Each takes the GIL, which a busy Python thread keeps for 5 ms.


class CPython(Host):
    def has_own_threads(self, code: Code) -> Val:
        return thread_pool(code)["openmp"].ne(0)

    def run_on_own_threads(self, job: Record) -> None:
        code = job.address.code
        team = [_team_size(code).to(INT32), code.const(0, INT32)]
        code.call(thread_pool(code)["openmp"], [code.address_of(WORK), job.address, *team])

    def start(self, helper: Record) -> None:
        code = helper.address.code
        helper["alarm"] = code.call("PyThread_allocate_lock", [], POINTER)
        self.sleep(helper["alarm"])  # A new lock is free, so this only takes it.
        code.call("PyThread_start_new_thread", [code.address_of(HELPER_MAIN), helper.address], INT64)

    def sleep(self, alarm: Val) -> None:
        alarm.code.call("PyThread_acquire_lock", [alarm, alarm.code.const(1, INT32)], INT32)

    def wake(self, alarm: Val) -> None:
        alarm.code.call("PyThread_release_lock", [alarm])

    def limit_workers(self, workers: Val) -> Val:
        code, limited = workers.code, workers.code.variable(workers)
        with code.when((workers > 1) & self.has_own_threads(code)):
            limited.set(workers.min(_team_size(code)))
        return limited.get()

    @contextmanager
    def during_long_launch(self, code: Code) -> Iterator[None]:
        thread_state = code.call("PyEval_SaveThread", [], POINTER)
        yield
        code.call("PyEval_RestoreThread", [thread_state])

    def poll_outside_launch(self, code: Code) -> Val:
        return code.select(code.call("PyErr_CheckSignals", [], INT32).ne(0), code.const(abi.RAISED, INT64), 0)

    def interrupt(self, job: Record) -> None:
        code = job.address.code
        with code.when(job.acquire("status").eq(0) & _is_main_thread(code)):
            now = microseconds(code)
            job["signals_checked"] = code.select(job["signals_checked"].eq(0), now, job["signals_checked"])
            with code.when((now - job["signals_checked"]).to(UINT64) >= _US_BETWEEN_SIGNAL_CHECKS):
                job["signals_checked"], gil = now, code.call("PyGILState_Ensure", [], INT32)
                with code.when(code.call("PyErr_CheckSignals", [], INT32).ne(0)):
                    job.exchange("status", abi.RAISED)
                code.call("PyGILState_Release", [gil])

    def after_last_block(self, job: Record) -> None:
        """The main thread goes on polling, as another worker's block may never end."""
        code, workers = job.address.code, job["workers"]
        code.atomic("add", job.at("finished"), code.const(1, INT64))
        with code.when((workers > 1) & _is_main_thread(code)), code.forever() as wait:
            code.exit_when(job.acquire("finished") >= job.acquire("joined").min(workers), wait.exit)
            code.call(CHECK, [job.address], INT64)
            code.call("sched_yield", [], INT32)


def _team_size(code: Code) -> Val:
    """The size of PyTorch's OpenMP team, if it has one: OpenMP restarts its threads whenever the size changes."""
    pool = thread_pool(code)
    theirs = code.call(pool["openmp_threads"], [], INT32).to(INT64)
    return code.select((theirs > 1) & pool["is_fixed"].eq(0), theirs, theirs.max(pool["threads"]))


def _is_main_thread(code: Code) -> Val:
    return code.call("PyThread_get_thread_ident", [], INT64).eq(thread_pool(code)["main_thread"])


def define_print(module: Module) -> None:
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
