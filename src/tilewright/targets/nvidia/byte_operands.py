"""Brings to wgmma a GEMM whose 8-bit right operand is stored K×N, though wgmma reads bytes only with K contiguous.

Its left operand may come from registers, and be transposed as it is loaded. So where it can, the GEMM is transposed:

    gemm(a, b, acc)     →     gemm(bᵀ, aᵀ, accᵀ)

That needs `a` in shared memory with K contiguous, and leaves the rows of `acc` spread over the warps, which suits no
reduction and no second GEMM. Otherwise `b` goes through registers into another tile:

    gemm(a, b, acc)     →     copy(bᵀ, held);  copy(held, b2);  gemm(a, b2ᵀ, acc)

Both are always legal.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import statements as s
from tilewright.ir.expressions import Buffer
from tilewright.ir.layouts import Digit
from tilewright.ir.traversal import rewrite_statements, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.gemms import choose_tiling, gemm_shape, is_stored_by_rows, wants_whole_rows
from tilewright.targets.nvidia.mma import TRANSPOSED_BYTES
from tilewright.targets.nvidia.wgmma import uses_warpgroups

_TRANSPOSE = (1, 0)


def transpose_byte_operands(body: s.Block, context: Context) -> s.Block:
    whole_rows = wants_whole_rows(body)

    def takes_wgmma(gemm: s.Gemm) -> bool:
        tiling = choose_tiling(gemm, whole_rows, False, context)
        return uses_warpgroups(tiling) and tiling.instruction.b_type.bytes == 1

    gemms = [stmt for stmt in walk(body) if isinstance(stmt, s.Gemm)]
    hindered = {gemm for gemm in gemms if gemm.b.buffer.dtype.bytes == 1 and is_stored_by_rows(gemm.b)}
    # An accumulator has one layout, so all of its GEMMs are transposed or none.
    upright = {
        gemm.c.buffer for gemm in gemms if whole_rows or gemm not in hindered or not takes_wgmma(_transposed(gemm))
    }

    def rule(gemm: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(gemm, s.Gemm) and gemm in hindered:
            name = gemm.b.buffer.name
            if gemm.c.buffer not in upright:
                context.report.note(gemm, "transposed", f"{name} is the left operand of the transposed GEMM, for wgmma")
                gemm = _transposed(gemm)
            elif not context.fit.saves_shared_memory:
                second = s.Region.whole(Buffer(name, gemm.b.shape[::-1], gemm.b.buffer.dtype, "shared"))
                if takes_wgmma(direct := replace(gemm, b=second.permuted(_TRANSPOSE))):
                    context.report.note(gemm, "transposed", f"{name} is transposed into another tile, for wgmma")
                    yield from _copy_transposed(gemm, second, context)
                    gemm = direct
        yield gemm

    return rewrite_statements(body, rule)


def _transposed(gemm: s.Gemm) -> s.Gemm:
    a, b, c = (side.permuted(_TRANSPOSE) for side in (gemm.b, gemm.a, gemm.c))
    return replace(gemm, a=a, b=b, c=c, live=gemm.live and gemm.live[::-1])


def _copy_transposed(gemm: s.Gemm, target: s.Region, context: Context) -> Iterator[s.Stmt]:
    """The warps share out pieces of the size that one `ldmatrix` transposes."""
    (_, columns, k_size), (height, width) = gemm_shape(gemm), TRANSPOSED_BYTES.span
    rows, steps = -(-columns // height), k_size // width
    down = math.gcd(context.warps, rows)
    across = math.gcd(context.warps // down, steps)
    layout = TRANSPOSED_BYTES.extended(
        [Digit(steps // across, 1, across * width), Digit(rows // down, 0, down * height)],
        [Digit(down, 0, height), Digit(across, 1, width), Digit(context.warps // (down * across))],
    )
    held = s.Region.whole(replace(target.buffer, space="fragment", layout=layout))
    yield from (s.Alloc(held.buffer), s.Copy(gemm.b.permuted(_TRANSPOSE), held, location=gemm.location))
    yield from (s.Alloc(target.buffer), s.Copy(held, target, location=gemm.location))
