"""Reads the CSV file of convolutions that `--conv-shapes` names."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from tilewright.errors import ArgumentError

COLUMNS = (
    *("height", "width", "in_channels", "out_channels", "filter_h", "filter_w", "stride_h", "stride_w"),
    *("pad_h", "pad_w", "dilation_h", "dilation_w", "groups"),
)
_FORMAT = f"It is a CSV file in UTF-8, with the columns {', '.join(COLUMNS)}."
_NUMBERS = "Give each column one number, in plain digits with no separator: 1024, not 1,024."


def read_conv_shapes(path: str) -> list[tuple[int, ...]]:
    """Each shape has its numbers in the order of `COLUMNS`."""
    try:
        if shapes := list(_shapes(Path(path).read_text(encoding="utf-8-sig").split("\n"))):
            return shapes
        problem, remedy = "it has none", _FORMAT
    except OSError as error:
        problem, remedy = error.strerror or str(error), _FORMAT
    except UnicodeDecodeError:
        problem, remedy = "it is not UTF-8 text", 'Save it as "CSV UTF-8".'
    except ArgumentError as error:
        problem, remedy = error.problem, error.remedy
    raise ArgumentError(f"cannot read convolution shapes from {path}: {problem}", remedy)


def _shapes(lines: list[str]) -> Iterator[tuple[int, ...]]:
    rows = _rows(lines)
    header_row, header = next(rows)
    names = list(map(_normalised, header))
    for name in COLUMNS:
        if names.count(name) != 1:
            count = "more than one" if name in names else "no"
            raise ArgumentError(f"the header in row {header_row} has {count} column `{name}`", _FORMAT)
    # A stray delimiter shifts the later cells. If the last column is optional, only the count of cells may show that.
    width = max(n for n, name in enumerate(names, 1) if name)
    may_be_padded = names[width - 1] in COLUMNS
    for row, cells in rows:
        if any(cells[width:]) or (len(cells) < width if may_be_padded else len(cells) != len(names)):
            raise ArgumentError(f"row {row} has {len(cells)} cells, and the header has {width} names", _NUMBERS)
        yield tuple(_number(cells[names.index(name)], row, name) for name in COLUMNS)


def _rows(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The header and each later row that is not blank, with its line's number. A title may come before them."""
    counts = [sum(name in _normalised(line) for name in COLUMNS) for line in lines]
    start = counts.index(max(counts))
    if not counts[start]:
        raise ArgumentError("no row names the columns", _FORMAT)
    delimiter = max(",;\t|", key=lines[start].count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise ArgumentError(f"row {start + reader.line_num}: {error}", _FORMAT) from None


def _normalised(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.lower())


def _number(cell: str, row: int, name: str) -> int:
    """A spreadsheet may write 3 as 3.0, but 3.000 may be three thousand."""
    least, found = 0 if name.startswith("pad") else 1, re.fullmatch(r"(\d{1,18})([.,]00?)?", cell)
    if not found or int(found[1]) < least:
        problem = f"row {row}, column `{name}`: expected a whole number of at least {least}, got {cell!r}"
        raise ArgumentError(problem, "" if found else _NUMBERS)
    return int(found[1])
