"""Inputs on which a wrong candidate shows, made from those on which it may not. All are NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ir.effects import buffers_read
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Atomic, While
from tilewright.ir.traversal import walk
from tilewright.profiling.comparison import is_inexact
from tilewright.targets.host.signature import Signature


def atomically_updated(signature: Signature) -> set[Buffer]:
    atomics = (stmt for stmt in walk(signature.function.body) if isinstance(stmt, Atomic))
    return {stmt.buffer.memory for stmt in atomics if stmt.writes and not stmt.buffer.is_packed}


def make_revealing(signature: Signature, args: Sequence[Any]) -> bool:
    """Change `args` in place, alike for all candidates, and say whether anything has changed.

    A tensor that is only overwritten may already hold the answer, and a constant one, as in a warm-up call, hides a
    wrong index. Both get noise. Counters, locks and accumulators start at zero.
    """
    read, updated, has_changed = buffers_read(signature.function.body), atomically_updated(signature), False
    for position, (param, array) in enumerate(zip(signature.inputs, args, strict=True)):
        if not isinstance(array, np.ndarray) or not array.size:
            continue
        first, is_written = array.flat[0], param in signature.written
        is_blank = array.size > 1 and (array == first).all() and (is_inexact(array) or not (first or is_written))
        if param in updated:
            has_changed |= bool(array.any())
            array[...] = 0
        elif (is_blank and _always_ends(signature)) if param in read else is_written:
            random = np.random.default_rng(position)
            noise: Any = random.uniform(-1, 1, array.shape) if is_inexact(array) else random.integers(0, 3, array.shape)
            array[...], has_changed = noise.astype(array.dtype), True
    return has_changed


def make_positive(signature: Signature, args: Sequence[Any]) -> bool:
    """Replace negative floats by their magnitudes: a root or a logarithm of them is NaN in every candidate."""
    floats = [arg for arg in args if isinstance(arg, np.ndarray) and is_inexact(arg) and (arg < 0).any()]
    for array in floats:
        array[...] = np.abs(array)
    return bool(floats) and _always_ends(signature)


def _always_ends(signature: Signature) -> bool:
    """A `while` may never end on values that its author did not expect."""
    return not any(isinstance(stmt, While) for stmt in walk(signature.function.body))
