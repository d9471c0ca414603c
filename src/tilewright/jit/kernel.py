"""The kernel object, and `compile`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from tilewright.analysis.cost import measure_work
from tilewright.dynamo import in_graph, outside_dynamo
from tilewright.errors import ArgumentError, CompileError
from tilewright.forks import delaying_forks
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.expressions import Buffer
from tilewright.ir.printer import format_function
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule, as_schedule
from tilewright.jit.params import KernelParam
from tilewright.jit.pass_configs import apply_pass_configs
from tilewright.passes.portable import count_fills, scheduled_form
from tilewright.profiling.profiler import Profiler
from tilewright.profiling.supply import TensorSupplyType
from tilewright.runtime.arguments import given_tensors
from tilewright.runtime.autograd import recorded
from tilewright.runtime.cache.artifacts import Artifacts, Code
from tilewright.runtime.cache.saved import SavedKernel
from tilewright.runtime.executable import Executable
from tilewright.runtime.target import build_executable, concrete_target, resolve_target
from tilewright.targets.host.abi import DECLINED
from tilewright.targets.host.signature import Signature

_STAGES = ("asm", "llvm", "tile")
_TUNING = ("config", "latency", "ref_latency")

kernel_watchers: list[Callable[[JITKernel], None]] = []
"""Each is shown every new kernel."""

_is_deferring = ContextVar("is_deferring", default=False)


@contextmanager
def deferring() -> Iterator[None]:
    """A kernel that is made inside is compiled only when its code is needed, even if it names a target."""
    token = _is_deferring.set(True)
    try:
        yield
    finally:
        _is_deferring.reset(token)


class _Undecided(Executable):
    """Stands in until the first call's tensors show where a kernel is to run."""

    def __init__(self) -> None:
        pass


_UNDECIDED: Executable = _Undecided()


class JITKernel:
    """A compiled kernel. Call it with its parameters in order, leaving out those in `out_idx`, which it returns."""

    # The autotuner fills these in: the chosen parameters, and the milliseconds of the kernel and of its reference.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    _signature_type = Signature

    def __init__(
        self,
        func: PrimFunc,
        out_idx: object = None,
        *,
        target: object = None,
        pass_configs: object = None,
        schedule: Schedule | None = None,
        _code: Code | None = None,
        _saved_for: Sequence[str] = (),
    ) -> None:
        if not isinstance(func, PrimFunc):
            raise CompileError(f"expected a @T.prim_func, got {func!r}", "Call a factory first, to get its prim_func.")
        if func.outputs and out_idx is not None:
            raise CompileError("`out_idx` cannot be combined with T.empty", location=func.function.location)
        self.prim_func = func = apply_pass_configs(func, pass_configs)
        self._schedule = as_schedule(schedule)
        self._signature = self._signature_type(func.function, func.outputs or out_idx)
        self._artifacts = Artifacts(self._signature, self._schedule, _code, _saved_for)
        self._target, self._executables = resolve_target(target), dict[str, Executable]()
        self._latest = self._executable_for(()) if self._target and not _is_deferring.get() else _UNDECIDED
        self._explained: set[Executable] = set()
        for watcher in kernel_watchers:
            watcher(self)

    @property
    def _executable(self) -> Executable:
        """The executable of the latest call. With no target named, compiling waits until the code is needed."""
        if self._latest is _UNDECIDED:
            self._latest = self._executable_for(())
        return self._latest

    def _executable_for(self, args: Sequence[object]) -> Executable:
        return self._built(concrete_target(self._target, given_tensors(self._signature, args)))

    def _built(self, target: str) -> Executable:
        if target not in self._executables:
            self._executables[target] = build_executable(self._artifacts, target)
        return self._executables[target]

    @in_graph("kernel")
    def __call__(self, *args: object, **keywords: object) -> Any:
        if keywords:
            raise ArgumentError(f"{self.prim_func.function.name}: arguments are positional, got `{min(keywords)}=`")
        executable = self._latest
        result = executable.launch(*args)
        if type(result) is not int:
            return result
        return executable.recover(result, args) if result != DECLINED else self._call_checked(args)

    @outside_dynamo
    def _call_checked(self, args: Sequence[object]) -> Any:
        signature, executable = self._signature, self._executable_for(args)
        self._latest = executable
        given = list(zip(signature.inputs, args, strict=False))  # A wrong count is reported later.
        read = (arg for param, arg in given if param in signature.read or not isinstance(param, Buffer))
        written = (args[position] for position in signature.written_positions if position < len(args))

        def replaced() -> list[object]:
            return [arg for param, arg in given if param in signature.replaced]

        return recorded(signature.function.name, read, written, replaced, partial(executable.run, args))

    def __deepcopy__(self, memo: object) -> JITKernel:
        """A kernel never changes, so a copy of a model that holds one can share it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """It takes along whatever code it has so far."""
        return _unpickled, (self._saved(self._artifacts.held, {}).to_bytes(),), self._tuning()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the kernel, with the code for any call, for `tw.load`. A file that is there is replaced whole."""
        if not self._executables:
            self._latest = self._executable_for(())
        used = {target: executable.all_artifacts() for target, executable in list(self._executables.items())}
        code = {target: self._artifacts.held[target] for target in self._artifacts.saved_for} | used
        self._saved(code, self._tuning()).write(path)

    def export(self, path: str | os.PathLike[str], *, target: object = None) -> None:
        """Write `path`.o and `path`.h, which give a C program the kernel as a function named like the files.

        It is for the kernel's own target, or for `target`: "cpu" is this machine's, and one such as "cpu:avx2" is any
        that has those instructions.
        """
        with delaying_forks():
            from tilewright.runtime.cpu.exporting import export

        export(self._signature, self._schedule, self._target if target is None else target, path)

    def _tuning(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TUNING}

    def _saved(self, code: Code, tuning: dict[str, Any]) -> SavedKernel:
        func = self.prim_func
        return SavedKernel(func.function, self._schedule, self.out_idx, bool(func.outputs), self._target, tuning, code)

    def __repr__(self) -> str:
        return f"<kernel {self.prim_func.function.name}({', '.join(param.name for param in self._signature.inputs)})>"

    @property
    def out_idx(self) -> list[int]:
        return list(self._signature.out_idx)

    @property
    def params(self) -> list[KernelParam]:
        return list(map(KernelParam.of, self.prim_func.function.params))

    def get_kernel_source(self, kernel_only: bool = True, *, stage: str | None = None) -> str:
        """The fast variant as assembly ("asm", the default), LLVM IR ("llvm") or tile IR ("tile")."""
        stage = stage or self._executable.default_stage
        if stage not in _STAGES:
            raise ArgumentError(f"`stage`: expected one of {', '.join(_STAGES)}, got {stage!r}")
        if stage == "tile":
            return format_function(scheduled_form(self.prim_func.function, self._schedule))
        return self._executable.source(stage)

    def get_host_source(self) -> str:
        """What a call checks and allocates, as text. The launcher itself is generated, and has no source."""
        lines = [f"# The launcher of {self.prim_func.function.name}"]
        for position, param in enumerate(self.params):
            shape = "" if param.is_scalar() else f"[{', '.join(map(str, param.shape))}]"
            lines.append(f"{'allocate' if position in self.out_idx else 'check'} {param.name}: {param.dtype}{shape}")
        outputs = ", ".join(output.name for output in self._signature.outputs)
        return "\n".join([*lines, f"run {self.prim_func.function.name}", f"return {outputs or '[]'}", ""])

    def get_binary(self) -> bytes:
        """The fast variant's object file, or its cubin."""
        return self._executable.binary()

    def explain(self) -> Report:
        """What the compiler did, by source line: `str()` it for people, or call `.to_dict()`."""
        executable = self._executable
        if executable not in self._explained:
            measure_work(self.prim_func.function, executable.report)
            count_fills(self.prim_func.function, self._schedule, executable.report)
            self._signature.report_zeroing(executable.report)
            self._explained.add(executable)
        return executable.report

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, self._signature, tensor_supply_type, self._latest_used)

    def _latest_used(self) -> tuple[str, Executable]:
        latest = self._executable
        return next(item for item in self._executables.items() if item[1] is latest)


@in_graph("building")
def compile(
    func: PrimFunc,
    out_idx: object = None,
    execution_backend: object = None,
    target: object = None,
    target_host: object = None,
    verbose: object = None,
    pass_configs: object = None,
    compile_flags: object = None,
    *,
    schedule: Schedule | None = None,
) -> JITKernel:
    """Compile a `@T.prim_func`. The parameters at `out_idx` are allocated by each call and returned.

    Without a `target`, TILEWRIGHT_TARGET or else the tensors at the call decide. `schedule` steers the compiler. The
    other keywords are hints, except for two keys of `pass_configs`: TL_DISABLE_THREAD_STORAGE_SYNC leaves the barriers
    to the author, and TL_ENABLE_FAST_MATH lets a GPU approximate.
    """
    return JITKernel(func, out_idx, target=target, pass_configs=pass_configs, schedule=schedule)


def load(path: str | os.PathLike[str], *, target: object = None) -> JITKernel:
    """Read a kernel that `save` wrote, in this release or an earlier one. It holds native code, so trust its source.

    A file for other hardware is refused. With a `target`, whatever the file lacks for that is compiled.
    """
    saved = SavedKernel.read(path)
    if target is not None:
        return _restored(saved, target, saved.usable_code(required=False))
    code = saved.usable_code(required=True)
    return _restored(saved, next(iter(code)) if len(code) == 1 else saved.target, code, list(code))


def _unpickled(data: bytes) -> JITKernel:
    """Pickles name this function, and a model's may be kept for years."""
    saved = SavedKernel.from_bytes(data, "a pickled kernel")
    return _restored(saved, saved.target, saved.usable_code(required=False))


def _restored(saved: SavedKernel, target: object, code: Code, saved_for: Sequence[str] = ()) -> JITKernel:
    func = PrimFunc(saved.function, tuple(saved.out_idx) if saved.is_eager else ())
    out_idx = None if saved.is_eager else saved.out_idx
    kernel = JITKernel(func, out_idx, target=target, schedule=saved.schedule, _code=code, _saved_for=saved_for)
    vars(kernel).update({name: saved.tuning.get(name) for name in _TUNING})
    return kernel
