"""A compiled kernel with the members of TileLang's, and the functions that make one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from tilewright.compat.api.profilers import Profiler
from tilewright.compat.api.targets import Target, generation_of
from tilewright.compat.device import stands_in_for_gpu
from tilewright.compat.refusals import refusing
from tilewright.config import logger
from tilewright.errors import ArgumentError, DeviceError, Error
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.schedule import Schedule
from tilewright.jit import kernel
from tilewright.jit.pass_configs import apply_pass_configs
from tilewright.profiling.supply import TensorSupplyType
from tilewright.runtime.target import TARGETS, build_executable
from tilewright.targets.host.signature import Signature

_Item = TypeVar("_Item")
_File = str | os.PathLike[str]


@refusing("artifact backend backend_context execution_backend_spec export_library export_sass from_database show_sass")
class JITKernel(kernel.JITKernel):
    """It is its own `adapter`. The hints are kept only so that they can be read."""

    execution_backend: object = None
    target_host: object = None
    compile_flags: object = None
    verbose: object = False
    pass_configs: object = None
    _named_target: object = None

    def __init__(
        self,
        func: Any = None,
        out_idx: object = None,
        execution_backend: object = None,
        target: object = None,
        target_host: object = None,
        verbose: object = False,
        pass_configs: object = None,
        from_database: object = False,
        compile_flags: object = None,
        backend_context: object = None,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        func = following_attributes(func) if isinstance(func, PrimFunc) else func
        super().__init__(func, out_idx, target=target, pass_configs=pass_configs, schedule=schedule)
        self.execution_backend, self.target_host, self.verbose = execution_backend, target_host, verbose
        self.pass_configs, self.compile_flags, self._named_target = pass_configs or {}, compile_flags, target

    @classmethod
    def from_tilelang_function(cls, tilelang_func: PrimFunc, **kwargs: Any) -> Self:
        return cls(tilelang_func, **kwargs)

    def __call__(self, *args: object, stream: Any = None, skip_tensor_validation: object = False, **others: Any) -> Any:
        """`stream` is a stream's handle. The arguments are always checked."""
        if stream is None or stands_in_for_gpu():
            return super().__call__(*args, **others)
        import torch

        with torch.cuda.stream(torch.cuda.ExternalStream(getattr(stream, "cuda_stream", stream))):
            return super().__call__(*args, **others)

    @property
    def adapter(self) -> Self:
        return self

    func = torch_function = adapter
    result_idx = kernel.JITKernel.out_idx

    @property
    def target(self) -> Target:
        """What the script takes it to be, wherever the kernel runs."""
        with suppress(ArgumentError):  # One of Tilewright's own names is none of TVM's.
            return Target(self._named_target)
        return Target("auto")

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self.params, self.out_idx, tensor_supply_type, self)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return self.get_profiler().run_once(func)

    def get_tuner_result(self) -> dict[str, Any]:
        if self.latency is None:
            raise ArgumentError("this kernel has not been tuned", "Make it with `autotune`.")
        return self._tuning()

    def update_tuner_result(self, latency: float, config: dict[str, Any], ref_latency: float | None) -> Self:
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    @property
    def resource_usage(self) -> dict[str, int]:
        """Of the launch that uses the most. It is empty unless a GPU's assembler has said."""
        launches: Any = self.explain().to_dict()["launches"]
        figures = {"n_regs": "registers", "n_spills": "spilled_bytes", "n_max_threads": "threads"}
        measured = [launch for launch in launches if "registers" in launch]
        return {name: max(launch[figure] for launch in measured) for name, figure in figures.items() if measured}

    @property
    def n_regs(self) -> int | None:
        return self.resource_usage.get("n_regs")

    @property
    def n_spills(self) -> int | None:
        return self.resource_usage.get("n_spills")

    @property
    def n_max_threads(self) -> int | None:
        return self.resource_usage.get("n_max_threads")

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    @property
    def host_source(self) -> str:
        return self.get_host_source()

    def show_source(self, which: str = "kernel") -> None:
        print(self._source(which))

    def print_source_code(self, which: str = "kernel", file: _File | None = None) -> None:
        if file is None:
            self.show_source(which)
        else:
            _write(file, self._source(which))

    def export_sources(self, kernel_path: _File | None = None, host_path: _File | None = None) -> None:
        if kernel_path is None and host_path is None:
            raise ArgumentError("`export_sources` needs `kernel_path`, `host_path` or both")
        for which, path in (("kernel", kernel_path), ("host", host_path)):
            if path is not None:
                _write(path, self._source(which))

    def show_ptx(self) -> None:
        print(self._ptx())

    def export_ptx(self, path: _File) -> None:
        _write(path, self._ptx())

    def _source(self, which: str) -> str:
        if which not in ("kernel", "host", "both"):
            raise ArgumentError(f"`which`: expected one of kernel, host, both, got {which!r}")
        sources = {"kernel": self.get_kernel_source, "host": self.get_host_source}
        return "\n".join(source() for name, source in sources.items() if which in (name, "both"))

    def _ptx(self) -> str:
        """For the GPU that the script sees, wherever the kernel runs."""
        generation = generation_of(self.target)
        if (simulated := f"sim:sm_{generation}{'a' * (generation == 90)}") not in TARGETS:
            raise DeviceError(f"Tilewright generates no PTX for the target {self.target}")
        return build_executable(self._artifacts, simulated).source("asm")


def _write(path: _File, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def following_attributes(func: PrimFunc) -> PrimFunc:
    """A program may carry its own outputs and `pass_configs`."""
    if (out_idx := func.attrs.get("tilelang_out_idx")) is not None and not func.outputs:
        func = replace(func, outputs=tuple(Signature(func.function, out_idx).out_idx))
    return apply_pass_configs(func, func.attrs.get("tilelang_pass_configs"))


def adopted(made: kernel.JITKernel, **hints: object) -> JITKernel:
    """A kernel that Tilewright's own code has just made, as TileLang's."""
    if not isinstance(made, JITKernel):
        made.__class__ = JITKernel
        vars(made).update(hints)
    assert isinstance(made, JITKernel)
    return made


def compile(
    func: Any = None,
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
    """As `tilewright.compile`."""
    hints = (execution_backend, target, target_host, verbose, pass_configs)
    return JITKernel(func, out_idx, *hints, compile_flags=compile_flags, schedule=schedule)


def cached(func: Any = None, out_idx: object = None, *args: object, **keywords: Any) -> JITKernel:
    """Every compilation goes through the cache."""
    return compile(func, out_idx, **keywords)


def par_compile(
    funcs: Iterable[PrimFunc],
    out_idx: object = None,
    execution_backend: object = None,
    target: object = None,
    target_host: object = None,
    verbose: object = None,
    pass_configs: object = None,
    compile_flags: object = None,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: object = None,
) -> list[JITKernel | None]:
    options = (out_idx, execution_backend, target, target_host, verbose, pass_configs, compile_flags)
    return compile_each(funcs, lambda func: compile(func, *options), ignore_error)


def compile_each(items: Iterable[_Item], make: Callable[[_Item], kernel.JITKernel], ignore_error: bool) -> list[Any]:
    """One after another, as the compiler is Python and threads would take turns. A failure may give None."""

    def attempt(item: _Item) -> kernel.JITKernel | None:
        try:
            made = make(item)
            made._latest_used()  # A kernel with no target would wait for its first call to compile.
            return made
        except Error as error:
            if not ignore_error:
                raise
            logger.warning("tilewright: a kernel did not compile: %s", error)
            return None

    return list(map(attempt, items))
