"""Random integer expressions in random nests of loops and branches, with every value that they take."""

import itertools
import random

import numpy as np
import pytest

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.dtypes import INDEX, INT8, INT32, UINT8, UINT32, UINT64
from tilewright.ir.expressions import Apply, Cast, Const, Select, Var
from tilewright.ir.operators import Op, convert, evaluate
from tilewright.ir.traversal import subexpressions

SMALL, HUGE = [-8, -3, -1, 0, 1, 1, 2, 2, 3, 4, 4, 6, 8, 15], [31, 63, 2**31, 2**32, 2**61, 2**62, 2**63 - 1, -(2**63)]
LINEAR = [Op.ADD, Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX]
OTHERS = [Op.TRUNCDIV, Op.TRUNCMOD, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR]
ROUNDS = [25, pytest.param(400, marks=pytest.mark.slow)]


class Nest:
    """A place inside some loops, with every value that the variables take there. Loops may have no turns."""

    def __init__(self, seed):
        self.pick = random.Random(seed)
        inputs = {
            Var("n", limits=(0, 9)): [0, 1, 4, 9],
            Var("offset", limits=(-4, 3)): [-4, -1, 0, 3],
            self.pick.choice([Var("wild"), Var("data", INT32), Var("bits", UINT32)]): [
                -(2**63),
                -(2**31),
                -2,
                5,
                2**63 - 1,
            ],
        }
        columns = np.array(list(itertools.product(*inputs.values()))).T
        self.values = {var: column.astype(var.dtype.numpy) for var, column in zip(inputs, columns, strict=True)}
        self.facts = Facts()

    def of(self, expr):
        known, size = dict(self.values), len(next(iter(self.values.values())))
        for node in sorted(subexpressions([expr]), key=lambda node: node.depth):
            operands = [known[operand] for operand in node.operands]
            with np.errstate(all="ignore"):
                if isinstance(node, Apply):
                    known[node] = evaluate(node.op, node.args[0].dtype, *operands)
                elif isinstance(node, Cast):
                    known[node] = convert(*operands, node.value.dtype, node.dtype)
                elif isinstance(node, Select):
                    known[node] = np.where(*operands)
                elif isinstance(node, Const):
                    known[node] = np.full(size, node.value, node.dtype.numpy)
        return known[expr]

    def integer(self, depth, dtype=INDEX):
        pick, roll = self.pick, self.pick.random()
        if depth == 0 or roll < 0.1:
            variables = list(self.values)
            return build.cast(pick.choice(variables + variables[:2] * 2 + variables[3:] * 4), dtype)
        if roll < 0.18:
            return build.cast(
                self.integer(depth, pick.choice([INDEX, INT32, INT32, UINT32, INT8, UINT8, UINT64])), dtype
            )
        if roll < 0.22:
            return build.select(
                self.condition(depth - 1), self.integer(depth - 1, dtype), self.integer(depth - 1, dtype)
            )
        if roll < 0.25:
            return build.apply(pick.choice([Op.NEG, Op.NOT]), self.integer(depth - 1, dtype))
        constant = build.const(pick.choice(SMALL if pick.random() < 0.93 else HUGE), dtype)
        operands = [
            self.integer(depth - 1, dtype),
            constant if pick.random() < 0.55 else self.integer(depth - 1, dtype),
        ]
        return build.apply(pick.choice(LINEAR * 3 + OTHERS), *operands[:: pick.choice([1, 1, 1, -1])])

    def condition(self, depth):
        pick, roll = self.pick, self.pick.random()
        if depth and roll < 0.3:
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            lazy = [build.select(a, b, build.FALSE), build.select(a, build.TRUE, b)]
            return pick.choice([build.apply(Op.AND, a, b), build.apply(Op.OR, a, b), build.negate(a), *lazy])
        op = pick.choice([Op.LT, Op.LT, Op.LE, Op.LE, Op.EQ, Op.NE])
        return build.apply(op, self.integer(depth), self.integer(pick.randint(0, depth)))

    def extent(self):
        """One that is short enough to list, and not always empty."""
        return next(size for size in iter(lambda: self.integer(2), None) if 1 < self.of(size).max() < 8)

    def loop(self, var, extent):
        turns = np.maximum(self.of(extent), 0)
        self.values = {name: column.repeat(turns) for name, column in self.values.items()}
        self.values[var] = np.arange(turns.sum()) - (turns.cumsum() - turns).repeat(turns)
        self.facts = self.facts.counting([(var, extent)])

    def branch(self):
        condition, holds = self.condition(2), self.pick.random() < 0.6
        there = self.of(condition) == holds
        if not there.any():
            there, holds = ~there, not holds
        self.values = {name: column[there] for name, column in self.values.items()}
        self.facts = self.facts.assuming(condition, holds)


def nests(count):
    for seed in range(count):
        nest = Nest(seed)
        for name in "ij":
            nest.loop(Var(name), nest.extent())
            if nest.pick.random() < 0.6:
                nest.branch()
        yield nest
