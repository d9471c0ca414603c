"""CUDA's shuffles, votes, matches and barriers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.frontend.dtypes import dtype
from tilewright.frontend.loops import each_element
from tilewright.frontend.names import snapshot
from tilewright.frontend.packed import unsigned
from tilewright.frontend.values import Value, as_value_or_vector, binary, convert, select
from tilewright.frontend.vectors import reinterpreted
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, UINT32
from tilewright.ir.operators import Op
from tilewright.ir.statements import WARP
from tilewright.language import threads
from tilewright.language.cuda.declarations import Builtin
from tilewright.language.debugging import device_assert
from tilewright.language.memory import alloc_var
from tilewright.language.roles import sync_threads
from tilewright.language.threads import ALL_LANES


def _folded(value: Value, mask: object, start: Value, step: Callable[[Value, Value, Value], Value]) -> Value:
    """`step(total, value, bit)` takes in each lane of `mask`, which may differ between the lanes."""
    members, total = snapshot(threads.ballot_sync(True, mask)), alloc_var(start.dtype, start)
    with each_element([build.index(WARP)], serial=True) as (lane,):
        theirs, bit = threads.shfl_sync(value, Value.index(lane)), convert(1, UINT32) << convert(Value(lane), UINT32)
        total.store(select((members & bit != 0).expr, step(total.current(), theirs, bit), total.current()))
    result: Value = snapshot(total.current())
    return result


def match_any_sync(value: object, mask: object = ALL_LANES) -> Value:
    """A uint32 with the bit of each lane in `mask` whose `value` has the same bits as this lane's."""
    own: Any = snapshot(as_value_or_vector(value))
    if own.expr.dtype is not BOOL:
        own = reinterpreted(own, dtype(unsigned(own.dtype.width)))
    return _folded(
        own, mask, convert(0, UINT32), lambda peers, theirs, bit: select((theirs == own).expr, peers | bit, peers)
    )


def match_all_sync(value: object, mask: object = ALL_LANES) -> Value:
    """`mask` if `value` has the same bits in all of its lanes, and otherwise 0."""
    are_same = match_any_sync(value, mask) == threads.ballot_sync(True, mask)
    return select(are_same.expr, convert(mask, UINT32), convert(0, UINT32))


def _match_all(mask: Value, value: Value, flag: Any) -> Value:
    matched: Value = snapshot(match_all_sync(value, mask))
    flag.store(matched != 0)
    return matched


def _reduced(op: Op, mask: Value, value: Value) -> Value:
    start = Value(build.reduction_identity(op, value.expr.dtype))
    return _folded(snapshot(value), mask, start, lambda total, theirs, _: binary(op, total, theirs))


def _shuffle(function: Callable[..., Value]) -> Builtin:
    return Builtin("uint32 any int32 int32?", lambda mask, value, lane, width=WARP: function(value, lane, width))


def _vote(function: Callable[..., Value]) -> Builtin:
    return Builtin("uint32 int32", lambda mask, predicate: function(predicate, mask))


BUILTINS = {
    "__shfl_sync": _shuffle(threads.shfl_sync),
    "__shfl_up_sync": _shuffle(threads.shfl_up),
    "__shfl_down_sync": _shuffle(threads.shfl_down),
    "__shfl_xor_sync": _shuffle(threads.shfl_xor),
    "__ballot_sync": _vote(threads.ballot_sync),
    "__any_sync": _vote(threads.any_sync),
    "__all_sync": _vote(threads.all_sync),
    "__uni_sync": _vote(lambda predicate, mask: match_all_sync(predicate != 0, mask) != 0),
    "__activemask": Builtin("", threads.activemask),
    "__match_any_sync": Builtin("uint32 any", lambda mask, value: match_any_sync(value, mask)),
    "__match_all_sync": Builtin("uint32 any pointer", _match_all),
    **{
        f"__reduce_{op}_sync": Builtin("uint32 any", partial(_reduced, op))
        for op in (Op.ADD, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR)
    },
    "__syncwarp": Builtin("uint32?", threads.sync_warp),
    "__syncthreads": Builtin("", sync_threads),
    "__syncthreads_count": Builtin("int32", threads.syncthreads_count),
    "__syncthreads_and": Builtin("int32", threads.syncthreads_and),
    "__syncthreads_or": Builtin("int32", threads.syncthreads_or),
    "__nanosleep": Builtin("uint32", lambda nanoseconds: None),  # CUDA allows a sleep of any length from zero.
    "__trap": Builtin("", lambda: device_assert(Value(build.FALSE), "__trap() was called")),
}
