"""Finds the loops in NVIDIA's and AMD's machine code, and says what their instructions do."""

import itertools
import math
import re
from dataclasses import dataclass

import networkx as nx

_KINDS = {
    "matrix": r"[A-Z]+MMA\.\w*\d{3}|[A-Z]GMMA\.|v_mfma",
    "load": r"LDG|UTMALDG|UBLKCP|(buffer|global|flat)_load",
    "exponential": r"MUFU\.EX2|v_exp_f32",
    "barrier": r"BAR\.|s_barrier",
    "wgmma_wait": r"WARPGROUP\.DEPBAR",
    "branch": r"BRA|s_c?branch",
    "end": r"EXIT|RET|BPT|s_endpgm",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{start})" for kind, start in _KINDS.items()))
_RETRY_LENGTH = 8
_LINE = re.compile(r"^(\.L\w+):|^\s+(?:/\*\w+\*/\s+)?((?:@\S+ )?)([A-Za-z][\w.]+)([^;\n]*)", re.MULTILINE)


@dataclass(frozen=True)
class Instruction:
    guard: str
    name: str
    operands: str

    def __str__(self):
        return f"{self.guard}{self.name}{self.operands}".rstrip()

    @property
    def kind(self):
        return (found := _KIND.match(self.name)) and found.lastgroup

    @property
    def falls_through(self):
        is_conditional = self.guard or "cbranch" in self.name or "," in self.operands
        return self.kind not in ("branch", "end") or bool(is_conditional)

    @property
    def multiply_adds(self):
        """A matrix instruction's, for each lane."""
        if shape := re.search(r"(\d+)x(\d+)x(\d+)", self.name):
            return math.prod(map(int, shape.groups())) // (64 if "mfma" in self.name else 128)
        return 16 * 8 * int(re.search(r"MMA\.168(\d+)", self.name)[1]) // 32

    @property
    def loaded_bytes(self):
        """A plain load's, for each lane."""
        if size := re.search(r"\.[US]?(8|16|64|128)\b", self.name):
            return int(size[1]) // 8
        return 1 if "byte" in self.name else 2 if "short" in self.name else 4 * int(self.name.partition("x")[2] or 1)


@dataclass
class Loop:
    """Its instructions include those of inner loops that only wait."""

    instructions: list[Instruction]

    def __len__(self):
        return len(self.instructions)

    def of_kind(self, kind):
        return [each for each in self.instructions if each.kind == kind]

    @property
    def multiply_adds(self):
        return sum(each.multiply_adds for each in self.of_kind("matrix"))

    @property
    def loaded_bytes(self):
        return sum(each.loaded_bytes for each in self.of_kind("load"))


def working_loops(text):
    """One kernel's innermost loops of matrix instructions, and its innermost loops that only load.

    Loops come from the control flow, as a backward branch need not close one. ptxas moves the retries of a wait behind
    the kernel's end, and those are left out.
    """
    code, labels = [], {}
    for label, *parts in _LINE.findall(text):
        labels[label] = len(code)
        code += [] if label else [Instruction(*parts)]
    flow = nx.DiGraph((at, at + 1) for at, each in enumerate(code[:-1]) if each.falls_through)
    branches = ((at, re.search(r"\.L\w+", each.operands)) for at, each in enumerate(code) if each.kind == "branch")
    flow.add_edges_from((at, labels[target[0]]) for at, target in branches if target)
    retries = _retries(code)

    def innermost(graph, kind):
        for nodes in nx.strongly_connected_components(graph):
            if len(nodes) > 1 and any(code[at].kind == kind for at in nodes):
                header = min(at for at in nodes if at == 0 or not nodes.issuperset(flow.predecessors(at)))
                yield from list(innermost(flow.subgraph(nodes - {header}), kind)) or [sorted(nodes - retries)]

    def loops(kind):
        return [Loop([code[at] for at in nodes]) for nodes in sorted(innermost(flow, kind))]

    return loops("matrix"), [loop for loop in loops("load") if not loop.of_kind("matrix")]


def _retries(code):
    """The short runs that nothing falls into, and that try an mbarrier again and jump back."""
    starts = [at for at in range(1, len(code)) if not code[at - 1].falls_through]
    runs = [
        range(start, end) for start, end in itertools.pairwise([*starts, len(code)]) if end - start <= _RETRY_LENGTH
    ]
    return {at for run in runs if any("TRYWAIT" in code[n].name for n in run) for at in run}
