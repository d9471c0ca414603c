"""A whole kernel as an LLVM module: the host's entry, and for each launch a task that runs a range of its blocks."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT64, INDEX
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.report import Report
from tilewright.ir.statements import MAX_WORKERS, Assert, Atomic, Block, Function, Gemm, Launch, Print
from tilewright.ir.traversal import allocated, bound_variables, walk
from tilewright.targets.cpu import memory
from tilewright.targets.cpu.cost import block_nanoseconds
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.cpu.layout import CACHE_LINE, WarpTile, names_used, tile_bytes
from tilewright.targets.cpu.pauses import Coroutine
from tilewright.targets.cpu.polling import Fuel
from tilewright.targets.cpu.statements import StatementEmitter
from tilewright.targets.host import abi
from tilewright.targets.host.records import read_frame, write_frame
from tilewright.targets.host.turns import run_in_turns
from tilewright.targets.llvm import math
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

_MAX_BLOCKS = 2.0**62


class KernelModule:
    def __init__(self, function: Function, isa: InstructionSet, report: Report) -> None:
        self.module = Module()
        math.specialize(self.module, isa.math)
        self.assertions: list[Assert] = []
        self.prints: list[Print] = []
        self._function, self._isa = function, isa
        self._emitter = StatementEmitter(report, Dependences.of(function), self.assertions, self.prints, self._launch)
        code = Code(self.module, abi.ENTRY, [POINTER], INDEX, exported=True)
        (frame,) = code.args
        names = abi.entry_names(function)
        host = self._scope(code, code.const(0, POINTER), Facts(), names, read_frame(frame, names))
        host.values[MAX_WORKERS] = code.load(code.address_of(abi.THREADS), INDEX)
        self._emitter.block(function.body, host)
        code.finish(0)

    def _scope(self, code: Code, scratch: Val, facts: Facts, names: Sequence[abi.Name], values: Sequence[Val]) -> Scope:
        pairs = list(zip(names, values, strict=True))
        scalars = {name: value for name, value in pairs if isinstance(name, Var)}
        addresses = {name: at for name, at in pairs if isinstance(name, Buffer)}
        return Scope(code, Fuel(code, scratch), self._isa, facts, scalars, addresses, self._function.fast_math)

    def _launch(self, launch: Launch, host: Scope) -> None:
        code = host.code
        blocks, rough_count = code.const(1, INDEX), code.const(1, FLOAT64)
        for extent in launch.extents:
            size = host(extent).max(0)
            blocks, rough_count = blocks * size, rough_count * size.to(FLOAT64)
        self.assertions.append(Assert(build.FALSE, "a grid has fewer than 2⁶² blocks", location=launch.location))
        with code.when(rough_count >= _MAX_BLOCKS, likely=False):
            code.ret(len(self.assertions))
        cost = host(block_nanoseconds(launch, self._isa.lanes))
        is_serial = launch.progress == "serial"
        workers = code.const(1, INDEX) if is_serial else code.call(abi.PLAN, [blocks, cost], INDEX)

        free = (names_used(walk([launch])) - bound_variables([launch])) | {
            name for name in (*self._function.sizes, *self._function.params) if isinstance(name, Var)
        }
        captured: dict[abi.Name, Val] = {tensor: at for tensor, at in host.addresses.items() if tensor in free}
        captured |= {var: value for var, value in host.values.items() if var in free}
        task = code.address_of(
            (self._coroutine if launch.has_waits else self._task)(launch, list(captured), host.facts)
        )
        frame, size = write_frame(code, list(captured.values())), _place_tiles(launch, host)[1]
        if launch.has_waits:
            status = run_in_turns(task, frame, blocks, workers, size, are_resident=launch.progress == "coresident")
        else:
            status = code.call(abi.RUN, [task, frame, blocks, cost, workers, size], INDEX)
        with code.when(status.ne(0), likely=False):
            code.ret(status)

    def _task(self, launch: Launch, captured: list[abi.Name], facts: Facts) -> str:
        code = Code(self.module, self.module.unique_name("task"), [POINTER, POINTER, INDEX, INDEX, INDEX], INDEX)
        frame, scratch, first, stop, is_fresh = code.args
        values = read_frame(frame, captured)
        scope = self._scope(code, scratch, facts, captured, values)
        offsets, _ = _place_tiles(launch, scope)
        names, values = [*captured, *offsets], [*values, *(scratch.offset(offset) for offset in offsets.values())]
        if launch.setup:
            with code.when(is_fresh.ne(0)):
                code.call(self._routine("setup", launch.setup, names, facts, launch), [*values, scratch], INDEX)
        if launch.teardown:
            with code.when(first.eq(stop)):
                code.call(self._routine("teardown", launch.teardown, names, facts, launch), [*values, scratch], INDEX)
        block = self._routine("block", launch.body, [*names, *launch.vars], facts.counting(launch.counters), launch)
        outcome = code.variable(code.const(0, INDEX))
        with code.counted(stop, first) as (number, blocks):
            status = code.call(block, [*values, *_position(launch, number, scope), scratch], INDEX)
            outcome.set(status)
            code.exit_when(status.ne(0), blocks.exit)
        self._drain_stores(launch, code)
        return code.finish(outcome.get())

    def _coroutine(self, launch: Launch, captured: list[abi.Name], facts: Facts) -> str:
        """One block, which can pause."""
        code = Coroutine(self.module, self.module.unique_name("block"), [POINTER, POINTER, INDEX])
        _, frame, scratch, number = code.args
        scope = self._scope(code, scratch, facts.counting(launch.counters), captured, read_frame(frame, captured))
        scope.values.update(zip(launch.vars, _position(launch, number, scope), strict=True))
        for tile, offset in _place_tiles(launch, scope)[0].items():
            scope.addresses[tile] = code.record.at("tiles").offset(offset)
        self._emitter.block(Block(launch.setup + launch.body), scope.nested(is_concurrent=True))
        self._drain_stores(launch, code)
        return code.finish(0)

    def _drain_stores(self, launch: Launch, code: Code) -> None:
        """Nothing else orders non-temporal stores before a task's end."""
        stores = (region for stmt in walk(launch.body) for region in stmt.writes)
        if any(memory.wants_streaming(region, self._isa) is not build.FALSE for region in stores):
            code.write("fence seq_cst")

    def _routine(self, name: str, body: Block, names: list[abi.Name], facts: Facts, launch: Launch) -> str:
        """A function with a parameter for each name, which is the way to tell LLVM what cannot overlap.

        The last is the worker's scratch memory, which only a poll uses.
        """
        types = [name.dtype.working if isinstance(name, Var) else POINTER for name in names]
        code = Code(self.module, self.module.unique_name(name), [*types, POINTER], INDEX)
        if any(isinstance(stmt, Gemm) for stmt in walk(body)):
            # LLVM would optimise it again after inlining it, which gains nothing where the time is in micro-kernels.
            code.add_attributes("noinline")
        *arguments, scratch = code.args
        # Other threads write these between one atomic access and the next.
        contended = {stmt.buffer.memory for stmt in walk(body) if isinstance(stmt, Atomic)}
        for parameter, argument in zip(names, arguments, strict=True):
            if isinstance(parameter, Buffer) and (
                parameter.is_tile or (self._function.disjoint and parameter not in contended)
            ):
                code.add_attributes("noalias", to=argument)
        scope = self._scope(code, scratch, facts, names, arguments)
        self._emitter.block(body, scope.nested(is_concurrent=launch.progress != "serial"))
        return code.finish(0)


def _position(launch: Launch, number: Val, scope: Scope) -> list[Val]:
    scope.values[counter := Var("number", limits=(0, INDEX.limits[1]))] = number
    return list(map(scope.nested(), launch.position(counter)))


def _place_tiles(launch: Launch, scope: Scope) -> tuple[dict[Buffer, Val], Val]:
    """Each tile's offset in a worker's scratch memory, and the size of that memory."""
    offsets, end = {}, scope.code.const(0, INDEX)
    for tile in allocated(Block(launch.setup + launch.body)):
        if tile.is_tile and not isinstance(tile, WarpTile):
            # The spare line keeps tiles of equal size from sharing their cache sets.
            offsets[tile], end = end, end + ((scope(tile_bytes(tile)) + (2 * CACHE_LINE - 1)) & -CACHE_LINE)
    return offsets, end
