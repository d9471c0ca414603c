"""GEMMs whose left operand has 2:4 sparsity. It is expanded into a dense tile, for `T.gemm`.

Four bits of metadata describe a group of dense columns: the positions of the two values that it keeps, two bits each.
A 32-bit value counts as two positions, so its groups keep one column of two.
"""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.loops import each_element
from tilewright.frontend.matrices import Matrix
from tilewright.frontend.operands import Operand
from tilewright.frontend.values import Value, convert, select
from tilewright.ir.dtypes import BOOL, INT32
from tilewright.language.memory import alloc_shared
from tilewright.language.tiles import GemmWarpPolicy, gemm

_CODE_BITS = 4


def sparse_group(values: Dtype) -> tuple[int, int]:
    """How many values a group keeps, and of how many dense columns."""
    if values.is_packed or values.bits > 32 or values.storage is BOOL:
        raise CompileError(f"a sparse operand holds numbers of 8, 16 or 32 bits, not {values}")
    return (1, 2) if values.bits == 32 else (2, 4)


def columns_per_element(values: Dtype, metadata: Dtype) -> int:
    """How many dense columns one element of the metadata describes."""
    if metadata.is_packed or not metadata.storage.is_integer:
        raise CompileError(f"a sparse operand's metadata is made of integers, not {metadata}")
    return metadata.bits // _CODE_BITS * sparse_group(values)[1]


def _expanded(name: str, values: Matrix, metadata: Matrix) -> Operand:
    (kept, width), per_element = sparse_group(values.dtype), columns_per_element(values.dtype, metadata.dtype)
    rows, inner = values.shape[0], 2 * values.shape[1]
    if inner % width or metadata.shape != (rows, -(-inner // per_element)):
        raise CompileError(
            f"{name}: the metadata {metadata} does not describe {values}, which stands for {rows}×{inner}",
            f"Give each row one {metadata.dtype} for every {per_element} dense columns, in groups of {width}.",
        )
    dense = alloc_shared((rows, inner), values.dtype)
    with each_element(dense.box.shape, serial=False) as position:
        m, k = map(Value.index, position)
        codes, element = metadata[m, k // per_element], values.dtype(0)
        code = convert(codes >> codes.dtype(k % per_element // width * _CODE_BITS), INT32)
        for number in reversed(range(kept)):
            is_here = (code >> 2 * number & 3) == k % width * (4 // width)
            element = select(is_here.expr, values[m, k // width * kept + number], element)
        dense.store(position, element)
    return dense


def gemm_sp(
    A_sparse: Operand,
    E: Operand,
    B: Operand,
    C: Operand,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """`T.gemm`, where `A_sparse` has the half of each row that is not zero, and `E` says where that half belongs."""
    name = "T.gemm_sp"
    values, right = Matrix.of(name, A_sparse, transpose_A), Matrix.of(name, B, transpose_B)
    if 2 * values.shape[1] != right.shape[0]:
        raise CompileError(f"{name}: the inner sizes differ: {values} and {right}", "Give `A_sparse` half of B's K.")
    dense = _expanded(name, values, Matrix.of(name, E, transpose_E))
    gemm(dense, B, C, transpose_B=transpose_B, clear_accum=clear_accum)


wgmma_gemm_sp = tcgen05_gemm_sp = gemm_sp
