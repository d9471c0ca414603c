"""Places in the user's source, with the chain of calls that led there."""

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
