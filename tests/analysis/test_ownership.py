"""The ownership prover against brute force."""

import random

import numpy as np
import pytest
from nests import ROUNDS, nests

from tilewright.analysis.accesses import accesses
from tilewright.analysis.facts import Facts
from tilewright.analysis.ownership import owns, owns_boxes
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX, INT32, UINT32
from tilewright.ir.expressions import Buffer, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import walk


def scrambled(nest, expr, depth):
    """An index from which `expr` can often be recovered."""
    pick, constant = nest.pick, nest.pick.choice([1, 2, 3, 4, 8, 16, -1, -8, 2**31, 2**62])
    if not depth:
        return expr
    other = pick.choice([nest.integer(1), nest.integer(0), build.index(constant)])
    narrow = build.apply(Op.MUL, build.cast(expr, INT32), build.const(INT32.wrap(constant), INT32))
    options = [
        build.add(build.mul(expr, constant), other),
        build.sub(other, expr),
        build.apply(Op.XOR, expr, other),
        build.floormod(expr, other),
        build.apply(Op.AND, expr, build.index(pick.choice([1, 3, 7, 6]))),
        build.cast(narrow, INDEX),
        build.floormod(build.cast(build.cast(build.sub(expr, 2), UINT32), INDEX), pick.choice([5, 7, 8, 2**32 - 3])),
    ]
    return scrambled(nest, pick.choice(options), depth - 1)


@pytest.mark.parametrize("count", ROUNDS)
def test_agents_that_own_their_elements_never_share_one(count):
    proofs = refusals = 0
    for nest in nests(4 * count):
        *inputs, i, j = nest.values
        for agents in ([i], [j], [i, j]):
            changing = [var for var in (inputs[1], i, j) if var not in agents and nest.pick.random() < 0.5]
            indices = [scrambled(nest, var, nest.pick.randint(1, 2)) for var in agents]
            if nest.pick.random() < 0.3:
                base = nest.pick.choice([nest.integer(0), build.index(3)])
                indices[:1] = build.floordiv(indices[0], base), build.floormod(indices[0], base)
            if not owns(indices, agents, nest.facts, changing):
                refusals += 1
                continue
            proofs += 1
            fixed = [var for var in nest.values if var not in (*agents, *changing)]
            places = np.array([nest.of(expr).astype(np.int64) for expr in (*fixed, *indices)]).T.tolist()
            owners = {}
            for place, agent in zip(places, np.array([nest.of(var) for var in agents]).T.tolist(), strict=True):
                assert owners.setdefault(tuple(place), agent) == agent, indices
    assert min(proofs, refusals) > count


def test_memory_hides_an_owner_unless_it_is_constant():
    i, table = Var("i"), Buffer("table", (build.index(1),), INDEX, "global")
    shifted = [build.add(Load(table, (build.ZERO,)), i)]
    assert not owns(shifted, [i], Facts())
    assert owns(shifted, [i], Facts(), constant=[table])


@pytest.mark.parametrize("count", ROUNDS)
def test_blocks_that_own_their_boxes_never_share_an_element(count):
    proofs, tensor = 0, Buffer("x", (build.index(1 << 20),), INT32, "global")
    for seed in range(20 * count):
        pick, (b, k, i) = random.Random(seed), map(Var, "bki")
        extents = {b: pick.choice([2, 3, 4]), k: pick.choice([1, 2, 3]), i: pick.choice([1, 2, 4])}
        steps = {b: pick.choice([1, 4, 4, 5, 8, -4]), k: pick.choice([0, 2, 16, 32, 48]), i: pick.choice([1, 1, 2, -1])}
        index = build.index(100)
        for var, step in steps.items():
            index = build.add(index, build.mul(var, step))
        stores = [
            s.Store(tensor, (build.add(index, shift),), build.const(0, INT32)) for shift in (0, pick.randrange(3))
        ]
        body = [s.For(k, build.index(extents[k]), s.Block([s.For(i, build.index(extents[i]), s.Block(stores))]))]
        facts = Facts().counting([(b, build.index(extents[b]))])
        if owns_boxes(accesses(body, facts), [b], facts):
            proofs += 1
            owners = {}
            for point in np.ndindex(*extents.values()):
                values = dict(zip(extents, map(build.index, point), strict=True))
                for store in (stmt for stmt in walk(body) if isinstance(stmt, s.Store)):
                    element = build.substitute(store.indices[0], values).value
                    assert owners.setdefault(element, point[0]) == point[0], f"seed {seed}"
    assert proofs > count
