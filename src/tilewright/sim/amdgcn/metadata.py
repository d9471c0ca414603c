"""Reads each kernel's arguments and limits from `.amdgpu_metadata`, which LLVM prints as YAML in block style."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_LINE = re.compile(r"( *(- +)?)(?:([\w.]+):)? *(.*)")


@dataclass
class Metadata:
    values: dict[str, str] = field(default_factory=dict)  # the items of a list are joined by spaces
    arguments: list[dict[str, str]] = field(default_factory=list)


def read_metadata(lines: Iterable[str]) -> dict[str, Metadata]:
    kernels: list[Metadata] = []
    section = key = ""
    depth = 0  # the column of a kernel's keys
    for line in lines:
        match = _LINE.match(line.expandtabs().rstrip())
        assert match
        column, is_item, name, value = len(match[1]), match[2], match[3], match[4].strip("'\"")
        if name and name.startswith("amdhsa."):
            section = name
        elif section != "amdhsa.kernels" or not (name or is_item):
            continue
        elif name and (not kernels or column <= depth):
            if is_item or not kernels:
                kernels.append(Metadata())
            depth, key = column, name
            kernels[-1].values[key] = re.sub(r"[\[\],]", " ", value).strip()
        elif name and key == ".args":
            if is_item or not kernels[-1].arguments:
                kernels[-1].arguments.append({})
            kernels[-1].arguments[-1][name] = value
        elif kernels:
            kernels[-1].values[key] += f" {value}"
    return {kernel.values.get(".name", ""): kernel for kernel in kernels}
