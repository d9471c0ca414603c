"""The passes that every target starts with."""

from __future__ import annotations

from tilewright.ir.statements import Function
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.recognize_copies import recognize_copies
from tilewright.passes.simplify import simplify_function


def canonicalize(function: Function) -> Function:
    function = simplify_function(function)
    function = remove_dead_code(function)
    return recognize_copies(function)
