"""A kernel made ready for one target."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.forks import delaying_forks
from tilewright.ir.report import Report
from tilewright.passes.portable import drop_schedule_barriers
from tilewright.runtime.arguments import BoundCall
from tilewright.targets.host.abi import DECLINED
from tilewright.targets.host.signature import Signature

if TYPE_CHECKING:
    from tilewright.runtime.gpu.driver import Gpu


latest_launch = threading.local()
"""For timers. Each launch that is not on the CPU sets `where`: to its GPU and stream, or to what imitated it."""


def decline(*args: object) -> int:
    return DECLINED


class Executable:
    """The interpreter's way of running a kernel, and the base of the others.

    `launch` returns the call's result, or an integer that `recover` turns into a result or an error. That keeps the
    usual call down to one native function. It declines any call that autograd must record.
    """

    launch: Callable[..., Any] = staticmethod(decline)
    default_stage = "tile"

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.report = Report(signature.function.name, "interpret")
        drop_schedule_barriers(signature.function, self.report)

    def run(self, args: Sequence[object]) -> Any:
        """A whole call, of which PyTorch is not told."""
        result = self.launch(*args)
        return self.recover(result, args) if type(result) is int else result

    def recover(self, status: int, args: Sequence[object]) -> Any:
        with delaying_forks():
            from tilewright.interpreter import run

        signature, call = self.signature, BoundCall(self.signature, args)
        allocated = call.allocate()
        run(signature.function, call.values, signature.allocated, signature.zeroed)
        latest_launch.where = "the interpreter"
        return call.result(allocated)

    def home(self) -> Gpu | None:
        """The GPU on which to make inputs for it; None for the host's memory."""
        return None

    def all_artifacts(self) -> dict[str, object]:
        """By name, the compiled code that serves any call."""
        return {}

    def source(self, stage: str) -> str:
        raise CompileError(f'the interpreter has no "{stage}" stage', 'Ask for stage="tile", or use target="cpu".')

    def binary(self) -> bytes:
        raise CompileError("the interpreter makes no binary", 'Use target="cpu".')
