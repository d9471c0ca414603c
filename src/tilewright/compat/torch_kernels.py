"""Places the tensors that Tilewright itself makes for a script."""

from __future__ import annotations

from typing import Any

from tilewright.compat.import_hooks import when_imported
from tilewright.compat.patching import intercept, intercept_everywhere
from tilewright.compat.torch_memory import is_marked, memories_in, place
from tilewright.compat.torch_operators import Function
from tilewright.kernel import JITKernel
from tilewright.runtime import arrays


def place_outputs() -> None:
    intercept(JITKernel, "__call__", _beside_arguments)
    when_imported("tilewright.ops.dispatch", lambda module: intercept_everywhere(module, "dispatch", _beside_arguments))
    # Generated inputs start as NumPy arrays.
    intercept_everywhere(arrays, "as_torch", lambda original, array: place(original(array)))


def _beside_arguments(original: Function, /, *args: Any, **keywords: Any) -> Any:
    """Outputs are on the device, unless every tensor argument is on the host."""
    result = original(*args, **keywords)
    if type(result) is list and not result:  # A kernel with no outputs needs no look at its arguments.
        return result
    operands = memories_in(args)
    return place(result, not operands or any(map(is_marked, operands)), operands)
