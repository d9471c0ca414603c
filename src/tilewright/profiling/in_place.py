"""Running a kernel many times without the effect of doing so on the arguments that it writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from tilewright.ir.effects import buffers_read
from tilewright.profiling.comparison import as_outputs, is_identical
from tilewright.runtime.arrays import copy_of, host_view, place_of, to_host, upload
from tilewright.runtime.views import Unusable
from tilewright.targets.host.signature import Signature


def copying(args: Sequence[object], positions: Sequence[int]) -> list[Any]:
    return [copy_of(arg) if position in positions else arg for position, arg in enumerate(args)]


def written_tensors(signature: Signature, args: Sequence[object]) -> dict[int, Any]:
    """By position. A pointer that is given as a number is no tensor."""
    return {n: args[n] for n in signature.written_positions if not isinstance(args[n], Number)}


def results_of(returned: object, signature: Signature, args: Sequence[object]) -> list[Any]:
    """What a kernel is judged by: its outputs, and then the tensors that it writes in place."""
    return [*as_outputs(returned), *written_tensors(signature, args).values()]


def expected_results(
    returned: object, signature: Signature, args: Sequence[object], before: Sequence[object]
) -> list[Any]:
    """What a reference, called with `args` that had the values `before`, expects of each of `results_of`.

    Where the kernel has outputs, a tensor that the reference neither changes nor returns is its workspace, and is None.
    """
    outputs, written = as_outputs(returned), written_tensors(signature, args)
    if not signature.outputs:
        return outputs_or_written(returned, signature, args)
    if len(outputs) != len(signature.outputs):
        return outputs
    return outputs + [None if is_identical(tensor, before[n]) else tensor for n, tensor in written.items()]


def outputs_or_written(returned: object, signature: Signature, args: Sequence[object]) -> list[Any]:
    """What the caller's own check gets of a kernel or its reference."""
    return as_outputs(returned) or list(written_tensors(signature, args).values())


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
