"""The instructions of Hopper's copy engine, and of the barriers in shared memory that it signals."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.expressions import Buffer, Expr
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.program import TensorMap
from tilewright.targets.gpu.shared_memory import tile_shape
from tilewright.targets.llvm.builder import Val
from tilewright.targets.nvidia.assembly import Assembly, braced
from tilewright.targets.nvidia.memory import operand

_LARGEST_BOX = 256


@dataclass(frozen=True, eq=False)
class Signal(s.Stmt):
    """Something done to a barrier in shared memory, which no dependence concerns."""

    barrier: s.Region


@dataclass(frozen=True, eq=False)
class Initialize(Signal):
    pass


@dataclass(frozen=True, eq=False)
class Expect(Signal):
    """So many more bytes are on their way. The phase ends once they have landed and one thread `arrives`."""

    size: int
    arrives: bool


@dataclass(frozen=True, eq=False)
class Await(Signal):
    phase: Expr


@dataclass(frozen=True, eq=False)
class TensorCopy(Signal):
    source: s.Region
    target: s.Region
    map: TensorMap

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.target,)


def in_tile_order(copy: s.Copy) -> tuple[s.Region, s.Region]:
    order = sorted(range(2), key=copy.target.axes.__getitem__)
    return copy.source.permuted(order), copy.target.permuted(order)


def map_axes(source: s.Region) -> list[int]:
    """A tensor's axes in its descriptor's order: the contiguous one, and then the others from the last."""
    return sorted(range(len(source.origin)), key=lambda axis: (axis != source.axes[1], -axis))


def box_rows(tile: Buffer) -> int:
    return min(tile_shape(tile)[-2], _LARGEST_BOX)


def emit_signal(stmt: Signal, maps: dict[TensorMap, Val], evaluator: ThreadEvaluator) -> None:
    asm = Assembly(evaluator.code)
    if isinstance(stmt, TensorCopy):
        return _emit_copy(stmt, maps[stmt.map], evaluator)
    barrier = operand(asm, evaluator.address(stmt.barrier))
    match stmt:
        case Initialize():
            asm.emit(f"mbarrier.init.shared.b64 {barrier}, 1;")
        case Expect(arrives=False):
            asm.emit(f"mbarrier.expect_tx.relaxed.cta.shared.b64 {barrier}, {stmt.size};")
        case Expect(size=0):
            asm.emit(f"mbarrier.arrive.shared.b64 _, {barrier};")
        case Expect():
            asm.emit(f"mbarrier.arrive.expect_tx.shared.b64 _, {barrier}, {stmt.size};")
        case Await():
            attempt = f"mbarrier.try_wait.parity.shared.b64 done, {barrier}, {asm.input(evaluator.short(stmt.phase))};"
            asm.emit(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", is_collective=True)
    return None


def _emit_copy(copy: TensorCopy, descriptor: Val, evaluator: ThreadEvaluator) -> None:
    tile, (rows, columns) = copy.target.buffer, tile_shape(copy.target.buffer)[-2:]
    name = f"cp.async.bulk.tensor.{len(copy.map.box)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    for row in range(0, rows, box_rows(tile)):
        for column in range(0, columns, copy.map.box[0]):
            asm, position = Assembly(evaluator.code), (build.index(row), build.index(column))
            target = operand(asm, evaluator.corner_address(s.Region(tile, copy.target.indices(position))))
            indices = [copy.source.indices(position)[axis] for axis in map_axes(copy.source)]
            coordinates = (n if evaluator.fits(n) else build.clamp(n, -(2**31), 2**31 - 16) for n in indices)
            source = f"[{asm.input(descriptor)}, {braced(asm.input(evaluator.short(n)) for n in coordinates)}]"
            asm.emit(f"{name} {target}, {source}, {operand(asm, evaluator.address(copy.barrier))};")
