"""Hopper's matrix instructions: four warps make 64 rows, reading their operands from shared memory asynchronously."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import FLOAT32, UINT32, UINT64, DType
from tilewright.ir.expressions import Buffer, Const, Expr
from tilewright.ir.layouts import Digit
from tilewright.ir.traversal import operands, rewrite_statements
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.gemms import gemm_shape, operand_part
from tilewright.targets.gpu.nodes import BlockWide, TiledGemm, element
from tilewright.targets.gpu.shared_memory import SWIZZLE_ROWS, panel_bytes, tile_shape
from tilewright.targets.gpu.tilings import MatrixInstruction, Tiling
from tilewright.targets.llvm.values import Val
from tilewright.targets.nvidia.assembly import Assembly, braced, statement
from tilewright.targets.nvidia.mma import ACCUMULATOR_NAMES, TYPE_NAMES, mma
from tilewright.targets.nvidia.registers import BLOCK_REGISTERS, OTHER_REGISTERS, registers_at_start
from tilewright.targets.nvidia.warps import WARPGROUP_THREADS, are_warpgroups, warp_number

_MOST_COLUMNS = 256
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpgroupGemm(TiledGemm):
    """A GEMM by wgmma. One that `is_async` runs on until a `WgmmaWait` covers it."""

    reads_a_in_place: bool
    is_async: bool = False

    @property
    def in_place(self) -> list[s.Region]:
        """The operands that it reads from shared memory, through descriptors."""
        return [self.b, self.a] if self.reads_a_in_place else [self.b]


@dataclass(frozen=True, eq=False)
class WgmmaWait(BlockWide):
    """Let all GEMMs finish but the latest `pending`. Until then they read their `operands`."""

    pending: int
    accumulators: tuple[Buffer, ...]
    operands: tuple[s.Region, ...] = ()

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (*self.operands, *self.writes)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return tuple(map(s.Region.whole, self.accumulators))


@dataclass(frozen=True, eq=False)
class Wgmma(s.Stmt):
    """One instruction, which accumulates into the registers from `c` on. An operand is a corner in shared memory or,
    for `a`, a first register.
    """

    instruction: MatrixInstruction
    a: s.Region
    b: s.Region
    c: s.Region
    columns: int
    transposed: tuple[bool, bool]
    overwrites: Expr

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return tuple(s.Region.whole(corner.buffer) for corner in (self.a, self.b, self.c))

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (s.Region.whole(self.c.buffer),)


@dataclass(frozen=True, eq=False)
class WgmmaFence(s.Stmt):
    """The wgmma that follow will see what has been written to these arrays so far."""

    arrays: tuple[Buffer, ...]

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return tuple(map(s.Region.whole, self.arrays))


@dataclass(frozen=True, eq=False)
class WgmmaCommit(s.Stmt):
    pass


def wgmma(a: DType, b: DType, accumulator: DType) -> MatrixInstruction:
    """For 8 columns. A warpgroup's repeats along a row become one instruction."""
    warp = mma(a, b, accumulator)
    name = f"wgmma.m64k{warp.shape[2]}.{ACCUMULATOR_NAMES[accumulator]}.{TYPE_NAMES[a]}.{TYPE_NAMES[b]}"
    left, accumulators = (layout.extended(threads=[Digit(4, 0, 16)]) for layout in (warp.a, warp.c))
    return replace(warp, name=name, a=left, b=warp.b.extended(threads=[Digit(4)]), c=accumulators, can_overwrite=True)


def has_warpgroups(context: Context) -> bool:
    return are_warpgroups(context.role.warps if context.role else tuple(range(context.warps)))


def uses_warpgroups(tiling: Tiling) -> bool:
    return tiling.instruction.c.thread_count == WARPGROUP_THREADS


def suits(gemm: s.Gemm, tiling: Tiling, context: Context) -> bool:
    """The right operand must be read in place, so nothing can be padded."""
    (rows, columns, k_size), instruction = gemm_shape(gemm), tiling.instruction
    if tiling.c.span != (rows, columns) or tiling.copies > 1 or k_size % instruction.shape[2]:
        return False
    width = _width(tiling, context)
    is_offered = instruction.c_type is FLOAT32 or width <= 32 or width % 16 == 0
    return is_offered and _is_readable(gemm.b.permuted((1, 0)), instruction.b_type, width, context)


def _width(tiling: Tiling, context: Context) -> int:
    """ptxas wants an instruction's accumulators to fit the registers that a thread starts with, before `setmaxnreg`."""
    threads = context.block_threads
    return _widest(tiling, registers_at_start(context.block_body, threads) or BLOCK_REGISTERS // threads // 8 * 8)


def _widest(tiling: Tiling, registers: int) -> int:
    most = min(_MOST_COLUMNS, max(8, 2 * (registers - OTHER_REGISTERS)))
    return 8 * max(count for count in range(1, most // 8 + 1) if tiling.repeats[1] % count == 0)


def is_narrowed(tiling: Tiling, registers: int) -> bool:
    """Whether threads that start with so many registers must use narrower instructions than they otherwise could."""
    return _widest(tiling, registers) < _widest(tiling, BLOCK_REGISTERS)


def _is_transposed(operand: s.Region) -> bool:
    """Whether an operand, whose last axis is K, is contiguous along the other one."""
    return operand.axes[1] != len(operand.origin) - 1


def _is_readable(operand: s.Region, dtype: DType, width: int, context: Context) -> bool:
    """Whether descriptors can name an operand's pieces, each `width` long and 32 bytes along K."""
    tile, rank = operand.buffer, len(operand.origin)
    is_matrix = sorted(operand.axes) == [rank - 2, rank - 1]
    if tile.space != "shared" or tile.dtype is not dtype or not is_matrix or not panel_bytes(tile):
        return False
    unit = panel_bytes(tile) if _is_transposed(operand) else 32
    if _is_transposed(operand) and (dtype.bytes != 2 or width * dtype.bytes % unit):
        return False
    row, column = (context.alignment.divisor(start) for start in operand.origin[-2:])
    return row % SWIZZLE_ROWS == 0 and column * dtype.bytes % unit == 0 and context.is_inside(operand)


def select_wgmma_operands(body: s.Block, context: Context) -> s.Block:
    """Once each fragment has its home, decide which left operands need not go through registers."""

    def rule(gemm: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(gemm, TiledGemm) and uses_warpgroups(gemm.tiling):
            in_place = _is_readable(gemm.a, gemm.tiling.instruction.a_type, 64, context)
            gemm = WarpgroupGemm(location=gemm.location, **operands(gemm), reads_a_in_place=in_place)
        yield gemm

    return rewrite_statements(body, rule)


def lower_warpgroup_gemm(gemm: WarpgroupGemm, context: Context) -> list[s.Stmt]:
    tiling, k_size, accumulators = gemm.tiling, gemm_shape(gemm)[2], gemm.c.buffer.registers
    instruction, (down, across), width = tiling.instruction, tiling.repeats, _width(tiling, context)
    each, group = instruction.shape[2], build.floordiv(warp_number(context), 4)
    top = build.mul(build.floormod(group, tiling.warp_grid[0]), 64 * down) if tiling.warp_grid[0] > 1 else build.ZERO
    left = build.mul(build.floordiv(group, tiling.warp_grid[0]), 8 * across) if tiling.warp_grid[1] > 1 else build.ZERO
    held, loading = None, list[s.Stmt]()
    if not gemm.reads_a_in_place:
        held, loading = _left_operand(gemm)
    transposed = held is None and _is_transposed(gemm.a), _is_transposed(gemm.b.permuted((1, 0)))

    def corner(operand: s.Region, *position: Expr) -> s.Region:
        return s.Region(operand.buffer, operand.indices(position))

    def multiplies() -> Iterator[s.Stmt]:
        for step in range(tiling.steps(k_size)):
            start, overwrites = build.index(step * each), build.FALSE if step else gemm.clear
            for row in range(down):
                a = corner(gemm.a, build.add(top, 64 * row), start)
                a = a if held is None else element(held, (step * down + row) * len(instruction.a.offsets))
                for column in range(0, 8 * across, width):
                    b = corner(gemm.b, start, build.add(left, column))
                    c = element(accumulators, (8 * row * across + column) // 2)
                    yield Wgmma(instruction, a, b, c, width, transposed, overwrites)

    inputs = tuple(filter(None, (None if gemm.clear is build.TRUE else accumulators, held)))
    wait = [] if gemm.is_async else [WgmmaWait(0, (accumulators,))]
    return [*loading, WgmmaFence(inputs), *multiplies(), WgmmaCommit(), *wait]


def _left_operand(gemm: WarpgroupGemm) -> tuple[Buffer, list[s.Stmt]]:
    """A fragment in the instruction's own order is taken as it is, so that LLVM carries it round a loop in words."""
    tiling, k_size, fragment = gemm.tiling, gemm_shape(gemm)[2], gemm.a.buffer
    layout = tiling.a(tiling.steps(k_size))
    if fragment.layout and fragment.dtype is tiling.instruction.a_type and gemm.a == s.Region.whole(fragment):
        if fragment.layout.offsets == layout.offsets and gemm.dtype.holds(fragment.dtype):
            return fragment.registers, []
    return operand_part(gemm, "a", build.ZERO, k_size, layout)


def emit_wgmma(stmt: Wgmma, evaluator: ThreadEvaluator) -> None:
    code, instruction, asm = evaluator.code, stmt.instruction, Assembly(evaluator.code)
    kind, places = instruction.c_type, evaluator.registers(stmt.c, stmt.columns // 2)
    is_fresh = stmt.overwrites is build.TRUE
    accumulators = braced([asm.output(kind) if is_fresh else asm.update(code.load(place, kind)) for place in places])
    if is_held := stmt.a.buffer.is_private:
        left = braced(map(asm.input, evaluator.read_words(stmt.a, len(instruction.a.offsets))))
    else:
        left = asm.input(_descriptor(stmt.a, stmt.transposed[0], evaluator))
    right = asm.input(_descriptor(stmt.b, stmt.transposed[1], evaluator))
    signs, transposes = (
        ([True, True] if kind.is_float else []),
        stmt.transposed[is_held:] if instruction.a_type.bytes == 2 else (),
    )
    adds = build.negate(stmt.overwrites)
    options = [str(int(adds.value)) if isinstance(adds, Const) else asm.input(evaluator(adds))]
    options += (str(int(option)) for option in (*signs, *transposes))
    name = instruction.name.replace("wgmma.m64", f"wgmma.mma_async.sync.aligned.m64n{stmt.columns}")
    text = f"{name} {accumulators}, {left}, {right}, {', '.join(options)};"
    for accumulator, place in zip(asm.emit(text, is_collective=True), places, strict=True):
        code.store(accumulator, place)


def _descriptor(corner: s.Region, is_transposed: bool, evaluator: ThreadEvaluator) -> Val:
    """In units of 16 bytes: the address, the step between panels, and the step between groups of 8 rows."""
    tile, panel = corner.buffer, panel_bytes(corner.buffer)
    address = evaluator.corner_address(corner)
    leading = tile_shape(tile)[-2] * panel // 16 if is_transposed else 1
    low = ((address.base.to(UINT32) >> 4) & 0x3FFF) + (address.offset // 16 + (leading << 16))
    return low.to(UINT64) | (SWIZZLE_ROWS * panel // 16 << 32 | _SWIZZLE_CODES[panel] << 62)


def emit_wgmma_order(stmt: WgmmaFence | WgmmaCommit | WgmmaWait, evaluator: ThreadEvaluator) -> None:
    """The registers pass through the instruction, so that LLVM moves no use of them across it."""
    if isinstance(stmt, WgmmaCommit):
        return statement(evaluator.code, "wgmma.commit_group.sync.aligned;")
    asm = Assembly(evaluator.code)
    if isinstance(stmt, WgmmaFence):
        text, arrays = "wgmma.fence.sync.aligned;", list(stmt.arrays)
    else:
        text, arrays = f"wgmma.wait_group.sync.aligned {stmt.pending};", list(stmt.accumulators)
    held = [(array, array.static_size or 0) for array in arrays]
    for array, count in held:
        for word in evaluator.read_words(element(array, 0), count):
            asm.update(word)
    words = iter(asm.emit(text, is_collective=True))
    for array, count in held:
        evaluator.write_words(element(array, 0), count, [next(words) for _ in range(count * array.dtype.bytes // 4)])
    return None
