"""Running a kernel many times without the effect of doing so on the arguments that it writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.effects import buffers_read
from tilewright.runtime.arguments import output_filler
from tilewright.runtime.arrays import Unusable, host_view
from tilewright.runtime.drivers.libraries import place_of, view_anywhere
from tilewright.runtime.drivers.transfers import to_host, upload
from tilewright.runtime.signature import Signature
from tilewright.tuning.array_kinds import copy_of
from tilewright.tuning.comparison import as_outputs


def written_positions(signature: Signature) -> list[int]:
    """Which arguments of a call the kernel writes in place."""
    return [position for position, param in enumerate(signature.inputs) if param in signature.written]


def copying(args: Sequence[object], positions: Sequence[int]) -> list[Any]:
    return [copy_of(arg) if position in positions else arg for position, arg in enumerate(args)]


def results_of(returned: object, signature: Signature, args: Sequence[object]) -> list[Any]:
    """What a kernel or its reference is judged by: what it returned or, if nothing, the arguments that are written."""
    return as_outputs(returned) or [args[position] for position in written_positions(signature)]


def restorer(signature: Signature, args: Sequence[object]) -> Callable[[], None]:
    """Puts back what is now in the arguments that the kernel both reads and writes.

    Without that, repeated calls could drift into infinities, denormals, other branches or other addresses.
    """
    updated = signature.written & buffers_read(signature.function.body)
    steps: list[Callable[[], None]] = []
    for arg in (arg for param, arg in zip(signature.inputs, args, strict=False) if param in updated):
        with suppress(Unusable):  # The call will say what is wrong with it.
            if place_of(arg):
                steps.append(partial(upload, arg, to_host(arg)))
            else:
                steps.append(partial(np.copyto, view := host_view(arg), view.copy()))

    def restore() -> None:
        for step in steps:
            step()

    return restore


@contextmanager
def zeroed_outputs() -> Iterator[None]:
    """Fresh memory may still hold another kernel's right answer, and would hide what this one leaves out."""
    token = output_filler.set(_zero)
    try:
        yield
    finally:
        output_filler.reset(token)


def _zero(output: Any) -> None:
    if place_of(output):
        view = view_anywhere(output)
        upload(output, np.zeros(view.shape, view.dtype))
    else:
        host_view(output).fill(0)
