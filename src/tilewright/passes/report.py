"""What the passes did, by source line."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.ir.statements import Stmt


@dataclass(frozen=True)
class Remark:
    file: str
    line: int
    kind: str
    text: str


@dataclass
class Report:
    kernel: str
    target: str
    remarks: list[Remark] = field(default_factory=list)

    def note(self, stmt: Stmt, kind: str, text: str) -> None:
        file, line = (stmt.location.file, stmt.location.line) if stmt.location else ("", 0)
        if (remark := Remark(file, line, kind, text)) not in self.remarks:
            self.remarks.append(remark)

    def to_dict(self) -> dict[str, object]:
        return {"kernel": self.kernel, "target": self.target, "remarks": [dict(vars(r)) for r in self._by_line()]}

    def __str__(self) -> str:
        lines = (f"  line {remark.line}: {remark.kind}: {remark.text}" for remark in self._by_line())
        return "\n".join([f"{self.kernel} on {self.target}", *lines])

    def _by_line(self) -> list[Remark]:
        return sorted(self.remarks, key=lambda remark: (remark.file, remark.line))
