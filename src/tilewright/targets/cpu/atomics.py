"""Atomic accesses. A tile belongs to one CPU thread, so only tensors need more than plain ones.

An element is updated by the CPU's atomic instructions. It has none for vectors, so a row of floats is updated plainly,
under a lock, which a single float's update then takes too. The address picks the lock, from the process's one table.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, BY_NAME, INT32, UINT64, DType
from tilewright.ir.expressions import Load
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic
from tilewright.targets.cpu.lanes import LaneEvaluator, Scope
from tilewright.targets.host import abi
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.expressions import apply
from tilewright.targets.llvm.values import Val

_BYTES_PER_LOCK = 4096


def emit_atomic(stmt: Atomic, scope: Scope) -> None:
    code, buffer, evaluator = scope.code, stmt.buffer, LaneEvaluator(scope)
    is_shared = buffer.space == "global" and scope.is_concurrent
    count = scope.lanes.count if scope.lanes else 1
    address, spanned = evaluator.place(buffer, stmt.indices)
    only_updates = isinstance(stmt.op, Op) and stmt.var is None
    is_locked = is_shared and takes_lock(stmt)
    if only_updates and (is_locked or not is_shared) and address.lanes == 1 and spanned == count:
        return _update_vector(stmt, evaluator, address, is_locked)

    values, mask = evaluator(stmt.value).splat(count), evaluator.mask(evaluator.in_range(buffer, stmt.indices), count)
    mask = (code.const(True, BOOL) if mask is None else mask).splat(count)
    if isinstance(op := stmt.op, Op) and only_updates and spanned == 1 and buffer.dtype.working is buffer.dtype:
        # Every lane has the same element, so the lanes are combined first.
        values = code.select(mask, values, evaluator(build.neutral(op, buffer.dtype)))
        values, mask, count = values.fold(lambda a, b: apply(op, buffer.dtype, a, b)), mask.any(), 1

    if isinstance(stmt.op, Op) and only_updates and not is_shared and address.lanes > 1:
        return _update_each(stmt.op, address, values, mask, buffer.dtype)

    expected = None if stmt.expected is None else evaluator(stmt.expected).splat(count)
    olds = code.variable(evaluator(build.safe_value(buffer)).splat(count))
    with code.count(count) as lane, code.when(mask.lane(lane)):
        place = address.offset(lane, buffer.dtype) if address.lanes < spanned else address.lane(lane)
        operands = values.lane(lane), None if expected is None else expected.lane(lane)
        with _locked(stmt, place, 1) if is_locked else nullcontext():
            old = _update(stmt, place, *operands, is_shared)
        olds.set(olds.get().with_lane(lane, old))
    if stmt.var:
        scope.values[stmt.var] = olds.get()
        if scope.lanes:
            scope.lanes.varying.add(stmt.var)
    return None


def _update_vector(stmt: Atomic, evaluator: LaneEvaluator, address: Val, is_locked: bool) -> None:
    assert isinstance(stmt.op, Op)
    value, count = evaluator(stmt.value), evaluator.lanes.count if evaluator.lanes else 1
    with _locked(stmt, address, count) if is_locked else nullcontext():
        old = evaluator.load(Load(stmt.buffer, stmt.indices))
        evaluator.store(stmt.writes[0], apply(stmt.op, stmt.buffer.dtype, old, value))


def takes_lock(stmt: Atomic) -> bool:
    """The tensor's own type decides, so that accesses through a view of another type exclude each other too."""
    return stmt.buffer.space == "global" and stmt.buffer.memory.dtype.is_float and stmt.op != "load"


@contextmanager
def _locked(stmt: Atomic, address: Val, count: int) -> Iterator[None]:
    """So many elements may lie under two locks, which every thread takes in the same order."""
    code = address.code
    ends = (address.offset(at * stmt.buffer.dtype.bytes).to(UINT64) for at in (0, count - 1))
    first, last = (end // _BYTES_PER_LOCK % abi.LOCK_COUNT * abi.LOCK_BYTES for end in ends)
    lower, upper = (code.address_of(abi.LOCKS).offset(at) for at in (first.min(last), first.max(last)))

    def acquire(lock: Val) -> None:
        with code.forever() as attempts:
            code.exit_when(code.atomic("xchg", lock, code.const(1, INT32)).eq(0), attempts.exit)
            code.call("sched_yield", [], INT32)

    def release(lock: Val) -> None:
        code.store(code.const(0, INT32), lock, order="release" if stmt.order == "relaxed" else "seq_cst")

    acquire(lower)
    with code.when(first.ne(last), likely=False):
        acquire(upper)
    yield
    with code.when(first.ne(last), likely=False):
        release(upper)
    release(lower)


def _update_each(op: Op, addresses: Val, values: Val, mask: Val, dtype: DType) -> None:
    """One lane after another, as two may have the same element. One that is off updates a spare, so none branches."""
    code, stored = addresses.code, conversions.stored_type(dtype)
    addresses = code.select(mask, addresses, code.stack(dtype.bytes).splat(addresses.lanes))
    for lane in range(addresses.lanes):
        old = conversions.from_stored(code.load(addresses.lane(lane), stored), dtype)
        code.store(conversions.to_stored(apply(op, dtype, old, values.lane(lane)), dtype), addresses.lane(lane))


def _update(stmt: Atomic, address: Val, value: Val, expected: Val | None, is_shared: bool) -> Val:
    """Apply the operation to one element, and give its old value."""
    code, dtype = address.code, stmt.buffer.dtype
    stored, word = conversions.stored_type(dtype), BY_NAME[f"uint{dtype.bits}"]
    if is_shared and dtype.is_integer and stmt.op in (Op.ADD, Op.AND, Op.OR, Op.XOR):
        return code.atomic(str(stmt.op), address, value)
    with code.forever() as attempts:
        bits = code.load(address, word, order="seq_cst" if is_shared else "")
        old = conversions.from_stored(bits.bits_as(stored), dtype)
        if expected is not None:
            code.exit_when(~old.eq(expected), attempts.exit)
        if stmt.op != "load":
            new = apply(stmt.op, dtype, old, value) if isinstance(stmt.op, Op) else value
            new_bits = conversions.to_stored(new, dtype).bits_as(word)
            if is_shared:
                code.exit_when(~code.compare_and_swap(address, bits, new_bits), attempts.repeat)
            else:
                code.store(new_bits, address)
        code.jump(attempts.exit)
    return old
