"""What a step is, and what it may refer to.

A block owns rows `y` to `y + bm` and columns `x` to `x + bn` of the tensors that it writes.
It may read the others anywhere.
"""

import random
from dataclasses import dataclass, replace

EACH = "for i, j in T.Parallel(bm, bn):"


@dataclass(frozen=True)
class Step:
    """Some lines, and the steps inside the last of them."""

    text: str
    body: tuple = ()

    def lines(self):
        yield from self.text.splitlines()
        yield from ("    " + line for step in self.body for line in step.lines())


def nest(header, *body):
    return Step(header, steps(*body))


def steps(*items):
    return tuple(Step(item) if isinstance(item, str) else item for item in items)


@dataclass(frozen=True)
class Scope:
    """`counters` names the serial loops around a step."""

    random: random.Random
    settings: dict
    counters: tuple = ()

    def inside(self, counter):
        return replace(self, counters=(*self.counters, counter))

    def one_of(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def two_sums(self):
        """Two different bm × bn tiles."""
        return self.random.sample(["acc", "tmp"], 2)

    def index(self):
        """An integer that is the same for the whole block."""
        last = self.counters[-1] if self.counters else self.one_of("0", "0", "bx")
        mixed = " + ".join(f"{name} * {self.one_of(1, 2, 3)}" for name in self.counters) or "1"
        others = f"({mixed})", f"Table[{last} + bx]", f"({last} + by) % 3", f"(2 - {last} + 0 * bx)", "count"
        return self.one_of(*[last] * 7, *others)

    def condition(self):
        """Likewise the same for the whole block."""
        subject = self.one_of(*[self.index()] * 4, *self.counters, "by", "T.cast(row[0], 'int32')")
        return f"{'bx' if subject.isdigit() else subject} {self.one_of('> 0', '!= 1', '< 2', '% 2 == 0')}"
