"""What the compiler did, by source line."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby

from tilewright.ir.expressions import Var
from tilewright.ir.statements import Launch, Stmt

Place = tuple[str, int]

_DATA_ONLY = ("pipeline_fills_per_block",)
"""Figures of the portable form, which need not describe the code of the report's target."""


@dataclass(frozen=True)
class Remark:
    """A remark that has a remedy is a warning."""

    file: str
    line: int
    kind: str
    text: str
    remedy: str = ""


@dataclass
class Report:
    kernel: str
    target: str
    remarks: dict[Remark, None] = field(default_factory=dict)
    """Each once, in the order of their making."""
    figures: dict[tuple[Place, Var], dict[str, object]] = field(default_factory=dict)
    """Each launch's figures by name. Its thread variable tells it from others that were made on the same line."""

    def copy(self) -> Report:
        figures = {key: dict(values) for key, values in self.figures.items()}
        return Report(self.kernel, self.target, dict(self.remarks), figures)

    def note(self, stmt: Stmt, kind: str, text: str) -> None:
        self.warn(stmt, kind, text, "")

    def warn(self, stmt: Stmt, kind: str, text: str, remedy: str) -> None:
        self.remarks[Remark(*_place(stmt), kind, text, remedy)] = None

    def retract(self, stmt: Stmt, kind: str) -> None:
        """For a pass that does what an earlier one said it could not."""
        self.remarks = {r: None for r in self.remarks if (r.file, r.line, r.kind) != (*_place(stmt), kind)}

    def measure(self, launch: Launch, **figures: object) -> None:
        """A figure is a number or, where it depends on the call's sizes, a formula as text."""
        self.figures.setdefault((_place(launch), launch.thread), {}).update(figures)

    def to_dict(self) -> dict[str, object]:
        return {
            "kernel": self.kernel,
            "target": self.target,
            "launches": [{"file": file, "line": line, **figures} for (file, line), figures in self._launches()],
            "remarks": [asdict(remark) for remark in self._by_line() if not remark.remedy],
            "warnings": [asdict(remark) for remark in self._by_line() if remark.remedy],
        }

    def __str__(self) -> str:
        return "\n".join([f"{self.kernel} on {self.target}", *self._lines()])

    def _lines(self) -> Iterator[str]:
        remarks = {place: list(group) for place, group in groupby(self._by_line(), lambda r: (r.file, r.line))}
        for place in sorted({*remarks, *(place for place, _ in self.figures)}):
            yield f"  line {place[1]}: {linecache.getline(*place).strip()}".rstrip() if place[1] else "  everywhere:"
            for figures in (figures for at, figures in self._launches() if at == place):
                for name, value in figures.items():
                    if name not in _DATA_ONLY:
                        yield f"    {name.replace('_', ' ')}: {f'{value:,}' if type(value) is int else value}"
            for remark in remarks.get(place, ()):
                yield f"    {'warning: ' if remark.remedy else ''}{remark.kind}: {remark.text}"
                if remark.remedy:
                    yield f"      {remark.remedy}"

    def _launches(self) -> list[tuple[Place, dict[str, object]]]:
        order = sorted(self.figures, key=lambda key: (key[1].serial, key[0]))
        return [(place, self.figures[place, thread]) for place, thread in order]

    def _by_line(self) -> list[Remark]:
        return sorted(self.remarks, key=lambda remark: (remark.file, remark.line))


def _place(stmt: Stmt) -> Place:
    return (stmt.location.file, stmt.location.line) if stmt.location else ("", 0)
