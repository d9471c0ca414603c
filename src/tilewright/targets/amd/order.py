"""Steers LLVM's scheduler, with a list of groups at the end of each stretch of code that has MFMAs.

The groups are made from the optimised IR, where the memory operations are those that the machine will have. LLVM fills
each group with instructions of its kind, and keeps the groups in order as far as the dependences allow.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

Group = tuple[str, int]
Order = str | Sequence[Group]

_MASKS = {"valu": 0x2, "salu": 0x4, "mfma": 0x8, "vmem": 0x10, "vmem_read": 0x20, "vmem_write": 0x40}
_MASKS |= {"ds": 0x80, "ds_read": 0x100, "ds_write": 0x200}
_OPERATIONS = {
    "mfma": r"@llvm\.amdgcn\.mfma",
    "drain": r"@llvm\.amdgcn\.s\.waitcnt\(i32 112\)",  # vmcnt(0)
    "barrier": r"@llvm\.amdgcn\.s\.barrier",
    "vmem_read": r"@llvm\.amdgcn\.raw\.ptr\.buffer\.load",
    "ds_read": r"= load .*addrspace\(3\)|@llvm\.amdgcn\.ds\.read",
    "address": r"= getelementptr .*addrspace\(3\).* i32 %",
    "ds_write": r"  store .*addrspace\(3\)",
}
_OPERATION = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _OPERATIONS.items()))
_END = re.compile(r"  (br|ret|switch|unreachable)\b|  .*@llvm\.amdgcn\.sched\.barrier")
_GROUP = "@llvm.amdgcn.sched.group.barrier"
_ALL = 1024
_MOST_GROUPS = 24
_LONGEST = 2000
"""Groups of memory operations, and lines, in one stretch. The scheduler's time grows steeply with both."""


def steered(llvm: str, orders: Mapping[str, Order]) -> str:
    """`orders` has one for each kernel."""
    if all(order == "llvm" for order in orders.values()):
        return llvm
    lines: list[str] = []
    operations: list[str] = []
    order: Order = "llvm"
    start = 0
    for line in llvm.splitlines():
        if line.startswith("define"):
            order = orders.get(line.partition("@")[2].partition("(")[0].strip('"'), "llvm")
        elif _END.match(line):
            if "mfma" in operations and len(lines) - start <= _LONGEST:
                groups = _PLANS[order](operations) if isinstance(order, str) else order
                lines += (f"  call void {_GROUP}(i32 {_MASKS[kind]}, i32 {n}, i32 0)" for kind, n in groups if n)
            operations, start = [], len(lines)
        elif line.startswith("  ") and (found := _OPERATION.search(line)):
            operations.append(str(found.lastgroup))
        lines.append(line)
    text = "\n".join([*lines, ""])
    return f"{text}declare void {_GROUP}(i32, i32, i32)\n" if _GROUP in text else llvm


def _phases(operations: list[str]) -> Iterator[list[str]]:
    """Between barriers, which only the arithmetic can cross."""
    kinds = (kind for kind in operations if kind not in ("address", "drain"))
    return (list(phase) for ends, phase in itertools.groupby(kinds, "barrier".__eq__) if not ends)


def _grouped(operations: list[str]) -> Iterator[Group]:
    """The addresses, then every memory operation, then the MFMAs that cover their latency."""
    yield "valu", _ALL
    for phase in _phases(operations):
        yield from ((kind, count) for kind, count in Counter(phase).items() if kind != "mfma")
    yield "mfma", operations.count("mfma")


def _interleaved(operations: list[str]) -> Iterator[Group]:
    """The first operands, then the other memory operations a few at a time between MFMAs.

    A read comes a step before its use. The last quarter of the MFMAs cover the last writes. Direct loads that must
    land within one iteration cannot be put off.
    """
    total, queue, seen = operations.count("mfma"), [], 0
    for phase in _phases(operations):
        reads, fills, step_start = [], [], seen
        for kind, run in itertools.groupby(phase):
            count = len(list(run))
            if kind == "ds_read":
                reads += [(kind, (step_start + seen) // 2)] * count
            elif kind == "mfma":
                step_start, seen = seen, seen + count
            else:
                fills += [kind] * count
        if "drain" in operations:
            queue += [*((kind, 0) for kind in fills), *reads]
        else:
            queue += [*reads, *((kind, seen) for kind in _alternating(fills))]
    first = next((n for n, (_, latest) in enumerate(queue) if latest), len(queue))
    # Not every VALU instruction may come first: those that shuffle the loaded data would wait for it there.
    yield "valu", operations[: operations.index("mfma")].count("address")
    yield from _runs([kind for kind, _ in queue[:first]])
    queue, placed = queue[first:], 0
    first_fill = next((n for n, (kind, _) in enumerate(queue) if kind == "ds_write"), -1)
    size = max(2, -(-len(queue) // min(_MOST_GROUPS, max(1, total // 2))))
    for start in range(0, len(queue), size):
        even = total * 3 // 4 * min(start + size, len(queue)) // len(queue)
        due = max(placed, min(even, *(latest for _, latest in queue[start:])))
        yield "mfma", due - placed
        if start <= first_fill < start + size:
            yield "valu", _ALL
        yield from _runs([kind for kind, _ in queue[start : start + size]])
        placed = due
    yield "mfma", total - placed


def _alternating(fills: list[str]) -> list[str]:
    """Each load follows the writes that free its registers, which gives it the longest time to land."""
    shares = [((n + 1) / count, kind) for kind, count in Counter(fills).items() for n in range(count)]
    return [kind for _, kind in sorted(shares)]


def _runs(kinds: list[str]) -> Iterator[Group]:
    return ((kind, len(list(run))) for kind, run in itertools.groupby(kinds))


_PLANS: dict[str, Callable[[list[str]], Iterator[Group]]] = {
    "llvm": lambda operations: iter(()),
    "grouped": _grouped,
    "interleaved": _interleaved,
}
