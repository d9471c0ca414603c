"""Emits a thread's program."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tilewright.analysis.facts import walk_with_facts
from tilewright.analysis.roles import ThreadSet
from tilewright.analysis.simplify import fit_int32
from tilewright.errors import Location
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import atom_order
from tilewright.ir.concurrency import Role, Roles, Yield
from tilewright.ir.dtypes import BOOL, BY_NAME, INDEX, INT32, INT64, UINT8, UINT32, UINT64
from tilewright.ir.expressions import Apply, Buffer, Const
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic
from tilewright.ir.traversal import used_variables, walk
from tilewright.targets.gpu.evaluator import ThreadEvaluator, stored_bits
from tilewright.targets.gpu.nodes import (
    Commit,
    EdgeBranch,
    Fault,
    Mma,
    Move,
    Realign,
    Sync,
    SyncThreadsCount,
    UnzeroedAlloc,
    element,
)
from tilewright.targets.gpu.program import RECORD_WORDS, RECORDS
from tilewright.targets.gpu.tilings import FMA
from tilewright.targets.llvm import conversions, expressions
from tilewright.targets.llvm.builder import Label, Loop
from tilewright.targets.llvm.values import Val


class Emitter:
    def __init__(self, body: s.Block, evaluator: ThreadEvaluator, messages: Messages, end: Label) -> None:
        self.evaluator, self.code, self.instructions = evaluator, evaluator.code, evaluator.instructions
        self.messages, self.end = messages, end
        self.loops: list[Loop] = []
        self.threads = {evaluator.context.thread, *(stmt.thread for stmt in walk(body) if isinstance(stmt, Role))}
        self.wide = {
            stmt.buffer
            for stmt, facts in walk_with_facts(body, evaluator.facts)
            if isinstance(stmt, s.Store) and stmt.buffer.dtype is INDEX and not fit_int32([stmt.value], facts)
        }
        """The 64-bit variables that need their upper halves."""

    def block(self, block: s.Block, owner: s.Stmt | None = None) -> None:
        facts = self.evaluator.facts
        with self.evaluator.nested(facts.inside(owner, block) if owner else facts):
            for stmt in block:
                self.evaluator.next_statement()
                self.statement(stmt)

    def statement(self, stmt: s.Stmt) -> None:
        code, evaluator, instructions = self.code, self.evaluator, self.instructions
        match stmt:
            case s.Store():
                self.store(stmt)
            case Move():
                self.move(stmt)
            case Realign():
                self.realign(stmt)
            case s.Let() if stmt.var.dtype.working is stmt.var.dtype:
                evaluator.values[stmt.var] = evaluator(stmt.value)
            case s.Let():
                evaluator.bind(stmt.var, evaluator.stored(stmt.value))
            case s.Attach():
                evaluator.bind_tensor(stmt.buffer, evaluator(stmt.address).to(INDEX))
            case s.Alloc() if not stmt.buffer.is_private or isinstance(stmt, UnzeroedAlloc):
                pass  # Shared memory does not start as zeros either.
            case s.Alloc():
                self.allocate(stmt.buffer)
            case EdgeBranch():
                threads = [var for var in used_variables(stmt.then) if var in self.threads]
                with code.when(evaluator(stmt.condition)), evaluator.afresh(sorted(threads, key=atom_order)):
                    self.block(stmt.then, stmt)
            case s.If():
                with code.either(evaluator(stmt.condition)) as arms:
                    for arm, block in zip(arms, (stmt.then, stmt.otherwise), strict=True):
                        with arm:
                            self.block(block, stmt)
            case Roles():
                self.roles(list(stmt))
            case Yield():
                instructions.sleep()
            case s.For():
                evaluator.hoist(stmt)
                stop = evaluator.short(stmt.extent) if evaluator.fits(stmt.extent) else evaluator(stmt.extent)
                with code.counted(stop) as (counter, loop):
                    evaluator.values[stmt.var] = counter.to(BY_NAME[f"uint{counter.dtype.bits}"]).to(INDEX)
                    self.loop_body(stmt, loop)
            case s.While():
                evaluator.hoist(stmt)
                with code.forever() as loop:
                    self.loop_body(stmt, loop)
            case s.Break() | s.Continue():
                code.jump(self.loops[-1].exit if isinstance(stmt, s.Break) else self.loops[-1].repeat)
            case s.Exit():
                code.jump(self.end)
            case s.Atomic():
                old = emit_atomic(stmt, evaluator)
                if stmt.var:
                    evaluator.bind(stmt.var, old)
            case s.Shuffle():
                evaluator.bind(stmt.var, self.shuffled(stmt))
            case SyncThreadsCount():
                evaluator.values[stmt.var] = instructions.syncthreads_count(evaluator(stmt.condition), stmt).to(INDEX)
            case Sync() | s.Barrier():
                instructions.barrier("block" if isinstance(stmt, Sync) else "warp")
            case Commit(queue="copies"):
                instructions.commit_copies()
            case s.Wait(queue="copies"):
                instructions.wait_for_copies(stmt.pending)
            case Mma():
                self.multiply(stmt)
            case Fault():
                self.messages.emit_fault(stmt, evaluator)
            case s.Print():
                self.messages.emit_print(stmt, evaluator)
            case _:
                instructions.statement(stmt, evaluator)

    def roles(self, roles: list[Role]) -> None:
        """Each test is of the warp's first thread, in a form that shows it to be the same in every lane."""
        if not roles:
            return
        evaluator, context, role = self.evaluator, self.evaluator.context, roles[0]
        members, first = ThreadSet.of(context.launch, role.warps), replace(context.thread)
        evaluator.values[first] = self.instructions.uniform(self.instructions.thread().to(UINT32)).to(INDEX)
        with self.code.either(evaluator(build.substitute(members.condition, {context.thread: first}))) as (
            inside,
            outside,
        ):
            with inside, evaluator.nested(evaluator.facts):
                assert role.thread
                evaluator.values[role.thread] = evaluator.short(members.rank).to(UINT32).to(INDEX)
                self.block(role.body)
            with outside, evaluator.nested(evaluator.facts):
                self.roles(roles[1:])

    def loop_body(self, stmt: s.For | s.While, loop: Loop) -> None:
        self.loops.append(loop)
        self.block(stmt.body, stmt)
        self.loops.pop()

    def allocate(self, buffer: Buffer) -> None:
        """A thread's own memory starts as zeros, which padding relies on."""
        code = self.code
        if buffer.space == "var":
            kind = INT32 if buffer.dtype is INDEX and buffer not in self.wide else conversions.stored_type(buffer.dtype)
            self.evaluator.variables[buffer] = code.variable(code.const(0, kind))
        else:
            start, size = (
                self.evaluator.array(buffer),
                code.const((buffer.static_size or 1) * buffer.dtype.bytes, INT64),
            )
            code.intrinsic(
                "memset", [start, code.const(0, UINT8), size, code.const(0, BOOL)], None, overloads=[start, size]
            )

    def store(self, stmt: s.Store) -> None:
        evaluator = self.evaluator
        if stmt.buffer.space == "var":
            is_short = stmt.buffer.dtype is INDEX and stmt.buffer not in self.wide
            return evaluator.variables[stmt.buffer].set((evaluator.short if is_short else evaluator.stored)(stmt.value))
        value, (place, check) = evaluator.stored(stmt.value), evaluator.element(stmt.buffer, stmt.indices)
        if check is not None:
            value = self.code.select(check, value, self.code.load(place, value.dtype))
        return self.code.store(value, place)

    def move(self, move: Move) -> None:
        evaluator, source, target = self.evaluator, move.source, move.target
        condition, size = evaluator.predicate(move.condition), move.count * source.buffer.dtype.bytes
        if source.buffer.is_private:
            words = evaluator.read_words(source, move.count)
            if target.buffer.is_private:
                evaluator.write_words(target, move.count, words)
            elif move.adds:
                self.instructions.add(evaluator.address(target), words, target.buffer.dtype, condition)
            else:
                self.instructions.store(evaluator.address(target), words, condition)
        elif target.buffer.is_private:
            words = self.instructions.load(
                evaluator.address(source), list(self.safe_words(source.buffer, size)), condition
            )
            evaluator.write_words(target, move.count, words)
        else:
            places = evaluator.address(source), evaluator.address(target)
            self.instructions.copy_async(*places, size, condition, evaluator.predicate(move.wanted))

    def realign(self, stmt: Realign) -> None:
        """By whole words, in a step for each bit of their number, and then by funnel shifts."""
        code, words = self.code, self.evaluator.read_words(stmt.source, 2 * stmt.count)
        shift = self.evaluator.short(stmt.shift).to(UINT32) * stmt.source.buffer.dtype.bytes
        for step in (2, 1):
            words = [
                code.select((shift & 4 * step).ne(0), far, near) for near, far in zip(words, words[step:], strict=False)
            ]
        words = [code.elementwise("fshr", high, low, (shift & 3) * 8) for low, high in itertools.pairwise(words)]
        self.evaluator.write_words(stmt.target, stmt.count, words)

    def safe_words(self, buffer: Buffer, size: int) -> Iterator[Val]:
        pattern = stored_bits(build.safe_value(buffer)).to_bytes(buffer.dtype.bytes, "little") * size
        for start in range(0, size, 4):
            word = pattern[start : start + min(size, 4)]
            yield self.code.const(int.from_bytes(word, "little"), BY_NAME[f"uint{8 * len(word)}"])

    def shuffled(self, stmt: s.Shuffle) -> Val:
        value, source = self.evaluator.stored(stmt.value), self.evaluator.short(stmt.source)
        match stmt.source:
            case Apply(op=Op.XOR, args=(thread, Const(value=mask))) if thread in self.threads:
                source = mask
        bits = BY_NAME[f"uint{value.dtype.bits}"]
        words = value.regrouped(UINT32) if bits is UINT64 else value.bits_as(bits).to(UINT32)
        for lane in range(words.lanes):
            words = words.with_lane(lane, self.instructions.shuffle(words.lane(lane), source))
        return (words if bits is UINT64 else words.to(bits)).regrouped(value.dtype)

    def multiply(self, stmt: Mma) -> None:
        evaluator, instruction, (down, across) = self.evaluator, stmt.tiling.instruction, stmt.tiling.repeats
        each_a, each_b, each_c = (len(layout.offsets) for layout in (instruction.a, instruction.b, instruction.c))

        def operand(array: Buffer, number: int, count: int) -> list[Val]:
            if instruction.name != FMA:
                return evaluator.read_words(element(array, number * count), count)
            return [evaluator(element(array, number * count + n).load()) for n in range(count)]

        lefts, rights = (
            [operand(stmt.a, n, each_a) for n in range(down)],
            [operand(stmt.b, n, each_b) for n in range(across)],
        )
        for row in range(down):
            for column in range(across)[:: -1 if row % 2 else 1]:  # Each shares an operand with the one before.
                places = evaluator.registers(element(stmt.c, (row * across + column) * each_c), each_c)
                accumulators = [self.code.load(place, instruction.c_type) for place in places]
                if instruction.name == FMA:
                    accumulators = _multiply_add(lefts[row], rights[column], accumulators)
                else:
                    accumulators = self.instructions.multiply(instruction, lefts[row], rights[column], accumulators)
                for accumulator, place in zip(accumulators, places, strict=True):
                    self.code.store(accumulator, place)


def _multiply_add(column: list[Val], rows: list[Val], accumulators: list[Val]) -> list[Val]:
    """`rows` has as many values as `accumulators` for each one of `column`."""
    for step, a in enumerate(column):
        pairs = zip(rows[step * len(accumulators) :], accumulators, strict=False)
        accumulators = [a.code.elementwise("fma", a, b, c) if a.dtype.is_float else a * b + c for b, c in pairs]
    return accumulators


# Atomic accesses. What the hardware lacks is a loop that compares and swaps the word around the element.


def emit_atomic(stmt: Atomic, evaluator: ThreadEvaluator) -> Val:
    """Gives the old value, as stored."""
    code, instructions, dtype = evaluator.code, evaluator.instructions, stmt.buffer.dtype
    address = replace(evaluator.address(stmt.reads[0]), is_constant=False)
    if stmt.expected is not None:
        unsigned = BY_NAME[f"uint{dtype.bits}"]
        wanted, desired = (evaluator.stored(expr).bits_as(unsigned) for expr in (stmt.expected, stmt.value))
        return instructions.compare_and_swap(address, wanted, desired, stmt.order).bits_as(dtype)
    if stmt.op != "store" or stmt.only_stores:
        if (old := instructions.atomic(stmt.op, address, evaluator.stored(stmt.value), dtype, stmt.order)) is not None:
            return old
    bits, word, value = BY_NAME[f"uint{dtype.bits}"], BY_NAME[f"uint{max(dtype.bits, 32)}"], evaluator(stmt.value)
    shift = code.const(0, word)
    if bits is not word:
        exact = address.base + address.offset
        address, shift = replace(address, base=exact & -4, offset=0), (exact & 3).to(UINT32) * 8
        if stmt.op in (Op.AND, Op.OR, Op.XOR):
            operand = evaluator.stored(stmt.value).bits_as(bits)
            operand = ~((~operand).to(word) << shift) if stmt.op is Op.AND else operand.to(word) << shift
            if (old := instructions.atomic(stmt.op, address, operand, word, stmt.order)) is not None:
                return (old >> shift).to(bits).bits_as(conversions.stored_type(dtype))
    guess = instructions.atomic("load", address, code.const(0, word), word, "relaxed")
    assert guess is not None
    seen, exchanged = code.variable(guess), evaluator.stored(stmt.value)
    with code.forever() as attempts:
        expected = seen.get()
        old_bits = (expected >> shift).to(bits)
        old = old_bits.bits_as(conversions.stored_type(dtype))
        if isinstance(stmt.op, Op):
            new = expressions.apply(stmt.op, dtype.working, evaluator.widened(old, dtype), value)
            stored = evaluator.stored_result(stmt.op, new, dtype)
        else:
            stored = exchanged
        change = (stored.bits_as(bits) ^ old_bits).to(word) << shift
        seen.set(instructions.compare_and_swap(address, expected, expected ^ change, stmt.order))
        code.exit_when(seen.get().eq(expected), attempts.exit)
    return old


# Failed assertions and prints, as records for the host. `program.RECORDS` has their form.


@dataclass
class Messages:
    """What the numbers in the records stand for."""

    assertions: list[tuple[str, Location | None]] = field(default_factory=list)
    prints: list[s.Print] = field(default_factory=list)

    def emit_fault(self, fault: Fault, evaluator: ThreadEvaluator) -> None:
        self.assertions.append((fault.message, fault.location))
        nothing, number = (evaluator.code.const(value, UINT64) for value in (0, len(self.assertions)))
        evaluator.instructions.compare_and_swap(evaluator.address(element(RECORDS, 0)), nothing, number, "relaxed")

    def emit_print(self, stmt: s.Print, evaluator: ThreadEvaluator) -> None:
        self.prints.append(stmt)
        code, instructions = evaluator.code, evaluator.instructions
        values = [code.const(len(self.prints), INT64), *(conversions.widest(evaluator(v)) for v in stmt.values)]
        counter = evaluator.address(element(RECORDS, 1))
        used = instructions.atomic(Op.ADD, counter, code.const(len(values), INT64), INT64, "relaxed")
        assert used is not None
        for position, value in enumerate(values, 1):
            place = replace(counter, base=counter.base + used * 8, offset=counter.offset + 8 * position)
            words = value.regrouped(UINT32)
            instructions.store(place, [words.lane(0), words.lane(1)], used <= RECORD_WORDS - 2 - len(values))
