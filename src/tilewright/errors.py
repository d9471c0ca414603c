"""The exceptions that Tilewright raises."""

from __future__ import annotations

from tilewright.location import Location


class Error(Exception):
    """Base of every Tilewright error: what is wrong, where in the user's source, and the way out."""

    def __init__(self, problem: str, remedy: str = "", location: Location | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy
        self.location = location

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.problem, self.location, self.remedy) if part)


class CompileError(Error):
    """The kernel is not a valid program, or cannot be compiled as asked."""


class ArgumentError(Error):
    """A call's arguments do not fit the kernel. Nothing has been written."""


class KernelError(Error):
    """A fault was found while the kernel ran. Its outputs may be partly written."""


class DeviceError(Error):
    """This machine cannot run the kernel."""
