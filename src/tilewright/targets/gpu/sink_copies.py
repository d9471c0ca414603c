"""Starts a deep pipeline's copies after the iteration's products, so that those can begin straight after the barrier.

    wait; sync; async: copies; gemm      →      wait; sync; gemm; async: copies

Legal since the copies fill a stage that this iteration does not read. With two stages they could not wait that long.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import statements as s
from tilewright.ir.traversal import rewrite_statements
from tilewright.targets.gpu.nodes import Product
from tilewright.targets.gpu.plan import Plan


def sink_copies(body: s.Block, plan: Plan) -> s.Block:
    def rule(loop: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(loop, s.For) and (loop.num_stages or 0) > 2:
            work = [stmt for stmt in loop.body if not isinstance(stmt, Product)]
            if work and isinstance(copies := work[-1], s.Async):
                loop = replace(loop, body=s.Block([*(stmt for stmt in loop.body if stmt is not copies), copies]))
        yield loop

    return rewrite_statements(body, rule)
