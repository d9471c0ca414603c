"""Lets one iteration's products run while the next one's start, where a pipelined loop does nothing else.

    wait; async: copies; gemm      →      wait; start gemm; let the one before finish; async: copies

The copies fill the stage that the earlier product read, so they come after it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.traversal import rewrite_statements
from tilewright.targets.gpu.nodes import Product
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.nvidia.wgmma import OpenProduct, ProductWait, reads_in_place


def overlap_products(body: s.Block, plan: Plan) -> s.Block:
    def rule(loop: s.Stmt) -> Iterator[s.Stmt]:
        groups = [stmt for stmt in loop.body if isinstance(stmt, s.Async)] if isinstance(loop, s.For) else []
        if not isinstance(loop, s.For) or not loop.num_stages or len(groups) != 1:
            yield loop
            return
        position = loop.body.index(groups[0])
        rest = [stmt for stmt in loop.body[position + 1 :] if not _is_bookkeeping(stmt)]
        products = [stmt for stmt in rest if isinstance(stmt, Product) and len(reads_in_place(stmt, plan)) == 2]
        if not products or products != rest or any(product.clear is build.TRUE for product in products):
            yield loop
            return
        plan.report.note(products[0], "overlapped", "runs on while the next iteration waits for its tiles")
        operands = tuple(dict.fromkeys(s.Region.whole(side.buffer) for p in products for side in (p.a, p.b)))
        wait = ProductWait(len(products), tuple(dict.fromkeys(product.c.buffer for product in products)), operands)
        started = [OpenProduct(**vars(stmt)) if stmt in products else stmt for stmt in loop.body[position + 1 :]]
        yield replace(loop, body=s.Block([*loop.body[:position], *started, wait, groups[0]]))
        yield replace(wait, pending=0)

    return rewrite_statements(body, rule)


def _is_bookkeeping(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.Let) and all(region.buffer.space == "var" for region in regions_touched(stmt))
