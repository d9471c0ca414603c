"""`compile_all`: many kernels at once, on all cores.

The passes are Python, so more cores take more processes. The caller compiles too, and need not wait for those to start.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from tilewright.caching import cached_property
from tilewright.config import is_set, is_watching_passes
from tilewright.errors import ArgumentError, CompileError, DeviceError
from tilewright.forks import delaying_forks
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.encoding import Json, decode, encode
from tilewright.ir.schedule import Schedule
from tilewright.jit.kernel import JITKernel, deferring
from tilewright.runtime.cache import fingerprint
from tilewright.runtime.cache.artifacts import Artifacts, NotCached, cached_only
from tilewright.runtime.cpu.threads import thread_count
from tilewright.runtime.target import architecture_named, build_executable, concrete_target, resolve_target
from tilewright.targets.host.signature import Signature


def compile_all(
    programs: Iterable[PrimFunc | JITKernel],
    out_idx: object = None,
    *,
    target: object = None,
    pass_configs: object = None,
    schedule: Schedule | None = None,
    progress: bool | None = None,
) -> list[JITKernel]:
    """`compile` for each of `programs`, on all cores. The kernels come in the same order, ready for their first call.

    An item may be a kernel, which keeps its own options; if it names no target, it is made ready for `target`. Kernels
    that a generator makes are not compiled one by one, so `compile_all(factory(n) for n in sizes)` suits `@tw.jit`.
    If some fail, the others are still compiled, and then the first failure is raised.
    """
    if not isinstance(programs, Iterable):
        raise ArgumentError(f"`programs`: expected a list of prim_funcs or kernels, got {programs!r}")
    options: dict[str, Any] = {"target": target, "pass_configs": pass_configs, "schedule": schedule}
    with Batch(target) as batch:
        with deferring():
            for each in programs:
                batch.add(each if isinstance(each, JITKernel) else JITKernel(each, out_idx, **options))
        batch.finish(progress)
    return batch.kernels


class Batch:
    """Kernels to compile. The other cores start on each as it is added, while the caller is making the next."""

    def __init__(self, target: object) -> None:
        self.kernels: list[JITKernel] = []
        self._target, self._jobs = resolve_target(target), dict[JITKernel, _Job]()
        self._missing = self._helpers = 0
        self._waiting, self._finished = SimpleQueue[_Job | None](), SimpleQueue[_Job]()
        self._stop = threading.Event()

    def __enter__(self) -> Batch:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._end_queue()

    def add(self, kernel: JITKernel) -> None:
        self.kernels.append(kernel)
        if kernel in self._jobs:
            return
        job = self._jobs[kernel] = _Job(kernel, concrete_target(kernel._target or self._target, ()))
        if job.is_cached():
            return
        self._missing += 1
        self._waiting.put(job)
        if self._helpers < min(self._most_helpers, self._missing - 1):
            self._helpers += 1
            threading.Thread(target=_help, args=[job.target, self._waiting, self._finished.put, self._stop]).start()

    def finish(self, progress: bool | None = None) -> None:
        """The caller compiles too, until all are done."""
        if self._missing:
            self._compile_missing(progress)
        if failed := [job for job in self._jobs.values() if job.error]:
            kernel, error = failed[0].kernel, failed[0].error
            assert error
            error.add_note(
                f"This is program {self.kernels.index(kernel)}, `{kernel.prim_func.function.name}`, "
                f"for {failed[0].target}. Of the {len(self._jobs)} programs, {len(failed)} failed."
            )
            raise error

    @cached_property
    def _most_helpers(self) -> int:
        # A sandbox's dumps would be lost, and after an edit it would be another compiler.
        is_alone = is_watching_passes() or is_set("TILEWRIGHT_FORBID_COMPILE") or fingerprint.was_edited()
        return 0 if is_alone else thread_count() - 1

    def _compile_missing(self, progress: bool | None) -> None:
        with delaying_forks():
            from tilewright.runtime.progress import progress_bar

        self._end_queue()
        own, finished = _taken(self._waiting), self._finished
        with progress_bar("compiling", self._missing, "kernel", progress) as bar:
            for _ in range(self._missing):
                job = finished.get() if not finished.empty() else next(own, None) or finished.get()
                if not job.error:
                    job.build()
                bar.update()

    def _end_queue(self) -> None:
        """Each helper, and the caller, stops at the first None that it takes."""
        for _ in range(self._helpers + 1):
            self._waiting.put(None)


@dataclass
class _Job:
    kernel: JITKernel
    target: str
    code: Json = None
    """What a sandbox compiled."""
    error: Exception | None = None

    def is_cached(self) -> bool:
        with suppress(NotCached), cached_only():
            self.build()
            return True
        return False

    def build(self) -> None:
        """Compiles whatever no sandbox has. A program that failed there fails again here, with its traceback."""
        if self.code:
            self.kernel._artifacts.adopt(self.target, self.code)
        try:
            self.kernel._built(self.target)
        except NotCached:
            raise
        except Exception as error:
            self.error = error


def _taken(waiting: SimpleQueue[_Job | None]) -> Iterator[_Job]:
    return iter(waiting.get, None)


def _help(
    target: str, waiting: SimpleQueue[_Job | None], finish: Callable[[_Job], None], stop: threading.Event
) -> None:
    """Has a sandbox take jobs once it has loaded the compiler. Where none can start, the caller does them all."""
    with delaying_forks():
        from tilewright.runtime import sandbox

    with suppress(CancelledError, DeviceError, OSError, sandbox.Failed), sandbox.borrowed(stop) as process:
        process.call(_load_compiler, target, seconds=None, stop=stop)
        for job in _taken(waiting):
            if stop.is_set():
                break
            try:
                artifacts = job.kernel._artifacts
                program, _ = encode((artifacts.signature.function, artifacts.signature.out_idx, artifacts.schedule))
                job.code = process.call(_compile, program, job.target, seconds=None, stop=stop)
            except sandbox.Died as death:
                job.error = CompileError(f"the compiler did not finish: {death}", "Please report this kernel.")
                raise
            except sandbox.Failed:
                pass
            finally:
                finish(job)


def _load_compiler(memory: object, target: str) -> None:
    """In a sandbox."""
    if target.startswith("cpu"):
        import_module("tilewright.runtime.cpu.compiling")
    else:
        architecture_named(target.partition(":")[2])


def _compile(memory: object, program: Json, target: str) -> Json:
    """In a sandbox."""
    (function, out_idx, schedule), _ = decode(program)
    artifacts = Artifacts(Signature(function, list(out_idx)), schedule)
    build_executable(artifacts, target)
    return artifacts.encoded(target)
