"""Hopper's matrix instructions: four warps make 64 rows, reading their operands from shared memory asynchronously."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import FLOAT32, INDEX, INT32, UINT32, UINT64, DType
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.traversal import rewrite_statements, used_variables
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.layouts import Digit
from tilewright.targets.gpu.nodes import Product, element
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.products import operand_part, product_shape
from tilewright.targets.gpu.shared_memory import SWIZZLE_ROWS, panel_bytes, tile_shape
from tilewright.targets.gpu.tilings import MatrixInstruction, Tiling
from tilewright.targets.llvm.builder import Val
from tilewright.targets.nvidia.assembly import Assembly, braced, statement
from tilewright.targets.nvidia.mma import TOTAL_NAMES, TYPE_NAMES, mma

GROUP_THREADS = 128
WARP = Var("warp", INT32, (0, 31))
_MOST_COLUMNS = 256
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True, eq=False, kw_only=True)
class OpenProduct(Product):
    """It is still running when the next statement starts."""


@dataclass(frozen=True, eq=False)
class ProductWait(s.TileOp):
    """Let all products finish but the latest `pending`. Until then they read their `operands`."""

    pending: int
    totals: tuple[Buffer, ...]
    operands: tuple[s.Region, ...] = ()

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class GroupMultiply(s.Stmt):
    """Into the registers from `c` on. An operand is a corner in shared memory or, for `a`, a first register."""

    instruction: MatrixInstruction
    a: s.Region
    b: s.Region
    c: s.Region
    columns: int
    transposed: tuple[bool, bool]
    overwrites: bool


@dataclass(frozen=True, eq=False)
class GroupFence(s.Stmt):
    """What was written to these arrays so far, the products that follow will see."""

    arrays: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class GroupCommit(s.Stmt):
    pass


def wgmma(a: DType, b: DType, total: DType) -> MatrixInstruction:
    """For 8 columns. A team's repeats along a row become one instruction."""
    warp = mma(a, b, total)
    name = f"wgmma.m64k{warp.shape[2]}.{TOTAL_NAMES[total]}.{TYPE_NAMES[a]}.{TYPE_NAMES[b]}"
    left, totals = (layout.extended(threads=[Digit(4, 0, 16)]) for layout in (warp.a, warp.c))
    return replace(warp, name=name, a=left, b=warp.b.extended(threads=[Digit(4)]), c=totals)


def is_grouped(tiling: Tiling) -> bool:
    return tiling.instruction.c.thread_count == GROUP_THREADS


def suits(gemm: s.Gemm, tiling: Tiling, plan: Plan) -> bool:
    """The right operand must be read in place, so nothing can be padded."""
    (rows, columns, depth), instruction = product_shape(gemm), tiling.instruction
    if tiling.c.span != (rows, columns) or tiling.copies > 1 or depth % instruction.shape[2]:
        return False
    width = _width(tiling)
    is_offered = instruction.c_type is FLOAT32 or width <= 32 or width % 16 == 0
    return is_offered and _is_readable(gemm.b.permuted((1, 0)), instruction.b_type, width, plan)


def _width(tiling: Tiling) -> int:
    across = tiling.repeats[1]
    return 8 * max(count for count in range(1, _MOST_COLUMNS // 8 + 1) if across % count == 0)


def _is_transposed(operand: s.Region) -> bool:
    """Of an operand whose last axis is the depth: whether it is the other that is contiguous."""
    return operand.axes[1] != len(operand.origin) - 1


def _is_readable(operand: s.Region, dtype: DType, width: int, plan: Plan) -> bool:
    """Whether descriptors can name an operand's pieces, each `width` long and 32 bytes deep."""
    tile, rank = operand.buffer, len(operand.origin)
    if (
        tile.space != "shared"
        or tile.dtype is not dtype
        or not panel_bytes(tile)
        or sorted(operand.axes) != [rank - 2, rank - 1]
    ):
        return False
    unit = panel_bytes(tile) if _is_transposed(operand) else 32
    if _is_transposed(operand) and (dtype.bytes != 2 or width * dtype.bytes % unit):
        return False
    row, column = (plan.alignment.divisor(start) for start in operand.origin[-2:])
    return row % SWIZZLE_ROWS == 0 and column * dtype.bytes % unit == 0 and plan.is_inside(operand)


def reads_in_place(product: Product, plan: Plan) -> list[s.Region]:
    """The operands that a product reads through descriptors."""
    if not is_grouped(product.tiling):
        return []
    return [product.b, *[product.a] * _is_readable(product.a, product.tiling.instruction.a_type, 64, plan)]


def lower_group_product(product: Product, plan: Plan) -> list[s.Stmt]:
    tiling, depth, totals = product.tiling, product_shape(product)[2], plan.array(product.c.buffer)
    instruction, (down, across), width = tiling.instruction, tiling.repeats, _width(tiling)
    each, group = instruction.shape[2], build.floordiv(build.cast(WARP, INDEX), 4)
    top = build.mul(build.floormod(group, tiling.teams[0]), 64 * down) if tiling.teams[0] > 1 else build.ZERO
    left = build.mul(build.floordiv(group, tiling.teams[0]), 8 * across) if tiling.teams[1] > 1 else build.ZERO
    held, loading = None, list[s.Stmt]()
    if len(reads_in_place(product, plan)) < 2:
        held, loading = operand_part(product, "a", build.ZERO, depth, tiling.a(tiling.steps(depth)), plan)
    transposed = held is None and _is_transposed(product.a), _is_transposed(product.b.permuted((1, 0)))

    def corner(operand: s.Region, *position: Expr) -> s.Region:
        return s.Region(operand.buffer, operand.indices(position))

    def multiplies() -> Iterator[s.Stmt]:
        for step in range(tiling.steps(depth)):
            start, overwrites = build.index(step * each), product.clear is build.TRUE and step == 0
            for row in range(down):
                a = corner(product.a, build.add(top, 64 * row), start)
                a = a if held is None else element(held, (step * down + row) * len(instruction.a.offsets))
                for column in range(0, 8 * across, width):
                    b, c = (
                        corner(product.b, start, build.add(left, column)),
                        element(totals, (8 * row * across + column) // 2),
                    )
                    yield GroupMultiply(instruction, a, b, c, width, transposed, overwrites)

    inputs = (*[totals] * (product.clear is not build.TRUE), *([held] if held else []))
    wait = [] if isinstance(product, OpenProduct) else [ProductWait(0, (product.c.buffer,))]
    return [*loading, GroupFence(inputs), *multiplies(), GroupCommit(), *wait]


def overlap_products(body: s.Block, plan: Plan) -> s.Block:
    """Lets one iteration's products run while the next one's start, where a pipelined loop does nothing else.

    wait; async: copies; gemm      →      wait; start gemm; let the one before finish; async: copies
    """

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


def bind_warp(body: s.Block, plan: Plan) -> s.Block:
    """A shuffle shows the assembler that `WARP` is the same throughout a warp, and so can be in a uniform register."""
    if WARP not in used_variables(body):
        return body
    return s.Block([s.Shuffle(WARP, build.cast(build.floordiv(plan.thread, 32), INT32), build.ZERO), *body])


def emit_group_multiply(stmt: GroupMultiply, evaluator: ThreadEvaluator) -> None:
    code, instruction, asm = evaluator.code, stmt.instruction, Assembly(evaluator.code)
    first = evaluator.facts.interval(stmt.c.origin[0])[0]
    places = [evaluator.element(stmt.c.buffer, (build.index(first + n),))[0] for n in range(stmt.columns // 2)]
    kind = instruction.c_type
    totals = braced([asm.output(kind) if stmt.overwrites else asm.update(code.load(place, kind)) for place in places])
    if stmt.a.buffer.is_private:
        words = evaluator.read_words(
            stmt.a.buffer, evaluator.facts.interval(stmt.a.origin[0])[0], len(instruction.a.offsets)
        )
        left, flags = braced(map(asm.input, words)), stmt.transposed[1:]
    else:
        left, flags = asm.input(_descriptor(stmt.a, stmt.transposed[0], evaluator)), stmt.transposed  # type: ignore[assignment]
    right = asm.input(_descriptor(stmt.b, stmt.transposed[1], evaluator))
    options = [not stmt.overwrites, *[True, True] * kind.is_float, *(flags if instruction.a_type.bytes == 2 else ())]
    name = instruction.name.replace("wgmma.m64", f"wgmma.mma_async.sync.aligned.m64n{stmt.columns}")
    text = f"{name} {totals}, {left}, {right}, {', '.join(str(int(option)) for option in options)};"
    for total, place in zip(asm.emit(text, is_collective=True), places, strict=True):
        code.store(total, place)


def _descriptor(corner: s.Region, is_transposed: bool, evaluator: ThreadEvaluator) -> Val:
    """In units of 16 bytes: the address, the step between panels, and the step between groups of 8 rows."""
    tile, panel = corner.buffer, panel_bytes(corner.buffer)
    address = evaluator.corner_address(corner)
    leading = tile_shape(tile)[-2] * panel // 16 if is_transposed else 1
    low = ((address.base.to(UINT32) >> 4) & 0x3FFF) + (address.offset // 16 + (leading << 16))
    return low.to(UINT64) | (SWIZZLE_ROWS * panel // 16 << 32 | _SWIZZLE_CODES[panel] << 62)


def emit_group_order(stmt: GroupFence | GroupCommit | ProductWait, evaluator: ThreadEvaluator) -> None:
    """The registers pass through the instruction, so that LLVM moves no use of them across it."""
    if isinstance(stmt, GroupCommit):
        return statement(evaluator.code, "wgmma.commit_group.sync.aligned;")
    asm = Assembly(evaluator.code)
    if isinstance(stmt, GroupFence):
        text, arrays = "wgmma.fence.sync.aligned;", list(stmt.arrays)
    else:
        text, arrays = f"wgmma.wait_group.sync.aligned {stmt.pending};", [*map(evaluator.plan.array, stmt.totals)]
    held = [(array, array.static_size or 0) for array in arrays]
    for array, count in held:
        for word in evaluator.read_words(array, 0, count):
            asm.update(word)
    words = iter(asm.emit(text, is_collective=True))
    for array, count in held:
        evaluator.write_words(array, 0, count, [next(words) for _ in range(count * array.dtype.bytes // 4)])
    return None
