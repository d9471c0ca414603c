"""The exceptions that Tilewright raises, and the places in the user's source that they point to."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A span of one source line. Columns count UTF-8 bytes, as CPython's do; `end` is None past the line's end."""

    file: str
    line: int
    function: str
    start: int | None = None
    end: int | None = None
    caller: Location | None = None

    def __str__(self) -> str:
        """Render as a traceback does: outermost call first, carets under the span."""
        lines = [] if self.caller is None else [str(self.caller)]
        lines.append(f'  File "{self.file}", line {self.line}, in {self.function}')
        source = linecache.getline(self.file, self.line).rstrip().encode()
        text = source.lstrip()
        if text:
            indent = len(source) - len(text)
            start = max(self.start or 0, indent)
            before, span = (part.decode(errors="ignore") for part in (source[indent:start], source[start : self.end]))
            lines += [f"    {text.decode()}", f"    {' ' * len(before)}{'^' * len(span)}"]
        return "\n".join(lines)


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
