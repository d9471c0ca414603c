"""The meaning of the IR in NumPy, a tile at a time, with checks. Every target is tested against it."""

from tilewright.interpreter.machine import run

__all__ = ["run"]
