"""A machine as LLVM names it. This is apart from the back end, so that naming one does not load LLVM."""

from __future__ import annotations

import re
from dataclasses import dataclass

_NEVER_GENERATED = re.compile(
    r"amx-.*|xsave.*|clflushopt|clwb|clzero|cldemote|enqcmd|fsgsbase|hreset|invpcid|kl|widekl|lwp|movdir.*|mwaitx|"
    r"pconfig|pku|ptwrite|rdpid|rdpru|rdrnd|rdseed|rtm|serialize|sgx|sha|shstk|tsxldtrk|uintr|waitpkg|wbnoinvd"
)
"""Instructions that only an intrinsic asks for. Virtual machines on one kind of CPU differ in these."""


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    def lacks(self, other: Machine) -> list[str]:
        """What code for another CPU may use, and this one does not have."""
        if _system(other.triple) != _system(self.triple):
            return [other.triple]
        wanted = {name[1:] for name in other.features.split(",") if name.startswith("+")}
        wanted -= {name[1:] for name in other.features.split(",") if name.startswith("-")}
        missing = {name for name in wanted if f"+{name}" not in self.features.split(",")}
        if not self.triple.startswith("x86"):  # Only on x86 does the list have all that the CPU's name implies.
            missing = (missing - {"neon"}) | ({other.cpu} - {"generic", self.cpu})
        return sorted(name for name in missing if not _NEVER_GENERATED.fullmatch(name))


def _system(triple: str) -> tuple[str, bool]:
    return triple.partition("-")[0], "linux" in triple
