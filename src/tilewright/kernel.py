"""The kernel object, and `compile`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.errors import ArgumentError, CompileError
from tilewright.frontend.buffers import size_value
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.functions import PrimFunc
from tilewright.ir.expressions import Buffer
from tilewright.ir.printer import format_function
from tilewright.passes.pipeline import canonicalize
from tilewright.passes.report import Report
from tilewright.runtime.executable import Executable
from tilewright.runtime.signature import Signature
from tilewright.runtime.target import build_executable, resolve_target
from tilewright.tuning.profiler import Profiler
from tilewright.tuning.supply import TensorSupplyType

_STAGES = ("asm", "llvm", "tile")


@dataclass(frozen=True)
class KernelParam:
    """A parameter's name and type. A scalar's shape is empty."""

    name: str
    dtype: dtype
    shape: list[Any]


class JITKernel:
    """A compiled kernel. Call it with its parameters in order, leaving out those in `out_idx`, which it returns."""

    def __init__(self, func: PrimFunc, out_idx: object = None, *, target: object = None) -> None:
        if not isinstance(func, PrimFunc):
            raise CompileError(f"expected a @T.prim_func, got {func!r}", "Call a factory first, to get its prim_func.")
        if func.outputs and out_idx is not None:
            raise CompileError("`out_idx` cannot be combined with T.empty", location=func.function.location)
        self.prim_func = func
        self._signature = Signature(func.function, func.outputs or out_idx)
        if name := resolve_target(target):
            self._executable = build_executable(self._signature, name)

    @cached_property
    def _executable(self) -> Executable:
        """With no target named, compiling waits until the code is needed. Every usable tensor is on the CPU."""
        return build_executable(self._signature, "cpu")

    def __call__(self, *args: object, **keywords: object) -> Any:
        if keywords:
            raise ArgumentError(f"{self.prim_func.function.name}: arguments are positional, got `{min(keywords)}=`")
        result = self._executable.launch(*args)
        return self._executable.recover(result, args) if type(result) is int else result

    def __repr__(self) -> str:
        return f"<kernel {self.prim_func.function.name}({', '.join(param.name for param in self._signature.inputs)})>"

    @property
    def out_idx(self) -> list[int]:
        return list(self._signature.out_idx)

    @property
    def params(self) -> list[KernelParam]:
        return [
            KernelParam(p.name, dtype(p.dtype), list(map(size_value, p.shape)) if isinstance(p, Buffer) else [])
            for p in self.prim_func.function.params
        ]

    def get_kernel_source(self, kernel_only: bool = True, *, stage: str | None = None) -> str:
        """The fast variant as assembly ("asm", the default), LLVM IR ("llvm") or tile IR ("tile")."""
        stage = stage or self._executable.default_stage
        if stage not in _STAGES:
            raise ArgumentError(f"`stage`: expected one of {', '.join(_STAGES)}, got {stage!r}")
        if stage == "tile":
            return format_function(canonicalize(self.prim_func.function))
        return self._executable.source(stage)

    def get_binary(self) -> bytes:
        """The fast variant's object file."""
        return self._executable.binary()

    def explain(self) -> Report:
        """What the compiler did, by source line: `str()` it for people, or call `.to_dict()`."""
        return self._executable.report

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, self._signature, tensor_supply_type)


def compile(
    func: PrimFunc,
    out_idx: object = None,
    execution_backend: object = None,
    target: object = None,
    target_host: object = None,
    verbose: object = None,
    pass_configs: object = None,
    compile_flags: object = None,
) -> JITKernel:
    """Compile a `@T.prim_func`. The parameters at `out_idx` are allocated by each call and returned.

    Without a `target`, TILEWRIGHT_TARGET or else the tensors at the call decide. The other keywords are hints.
    """
    return JITKernel(func, out_idx, target=target)
