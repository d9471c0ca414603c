"""Thread-level code. A warp has 32 lanes on every target.

Masks are accepted, and the lanes that take part in an exchange are those that reach it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.analysis.simplify import simplify
from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element
from tilewright.frontend.loops import GeneratedLoop, Loop, current_grid, only_if
from tilewright.frontend.operands import point
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import (
    Value,
    as_condition,
    as_index,
    as_integer,
    as_static_int,
    as_value,
    as_value_or_vector,
    binary,
    convert,
    of_same_type,
    select,
)
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, INT32, UINT32, UINT64
from tilewright.ir.expressions import Apply, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import WARP, Barrier, Exit, Shuffle, ThreadReduce
from tilewright.language.loops import get_block_binding
from tilewright.language.roles import sync_threads

ALL_LANES = 0xFFFFFFFF


def _axis(dim: int) -> int:
    if dim not in range(3):
        raise CompileError(f"threads have the axes 0, 1 and 2, not {dim!r}")
    return dim


def get_thread_binding(dim: int = 0) -> Value:
    """This thread's index along an axis of the block."""
    return current_grid().thread_index(_axis(dim))


def get_thread_bindings() -> list[Value]:
    """This thread's index along each of the block's three axes."""
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    """The number of threads along an axis of the block."""
    return (*current_grid().threads, 1, 1)[_axis(dim)]


def get_thread_extents() -> list[int]:
    """The number of threads along each of the block's three axes."""
    return [get_thread_extent(dim) for dim in range(3)]


def _thread() -> Value:
    return Value.index(current_grid().thread)


def get_lane_idx(warp_size: int | None = None) -> Any:
    """This thread's place in its warp."""
    return binary(Op.FLOORMOD, _thread(), warp_size or WARP)


def get_warp_idx(warp_size: int | None = None) -> Any:
    """The number of this thread's warp in the block."""
    return binary(Op.FLOORDIV, _thread(), warp_size or WARP)


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Any:
    """The number of this thread's warpgroup, of four warps, in the block."""
    return binary(Op.FLOORDIV, get_warp_idx(warp_size), warps_per_group or 4)


def thread_binding(start: Any, stop: Any = None, thread: Any = None, *, annotations: object = None) -> Loop:
    """A loop whose index is an axis of the threads or blocks, such as `"threadIdx.x"`.

    One that spans its whole axis is also that index, and can be given a name in place of a `for`.
    """
    if isinstance(stop, str):
        stop, thread = None, stop
    first, stop = (as_integer(end, "a loop's bound") for end in ((0, start) if stop is None else (start, stop)))
    kind, _, letter = str(thread).partition(".")
    if kind not in ("threadIdx", "blockIdx") or letter not in ("x", "y", "z"):
        raise CompileError(f'T.thread_binding takes an axis such as "threadIdx.x", not {thread!r}')
    axis = "xyz".index(letter)
    if kind == "threadIdx" and as_static_int(stop - first, "the loop's extent") > get_thread_extent(axis):
        raise CompileError(f"T.thread_binding needs {stop - first} threads, and T.Kernel has {get_thread_extent(axis)}")

    index = (get_thread_binding if kind == "threadIdx" else get_block_binding)(axis) + first
    is_inside = simplify((index < stop).expr, tracer().annotations.facts)

    def trace() -> Iterator[Value]:
        with only_if(is_inside):
            yield index

    return _WholeAxis(trace, index) if is_inside is build.TRUE else _PartOfAxis(trace, runs_once=True)


def launch_thread(thread: str, extent: object) -> Loop:
    """The index along a whole axis of the threads or blocks, such as `"threadIdx.x"`."""
    return thread_binding(extent, thread=thread)


class _PartOfAxis(GeneratedLoop):
    scalar_remedy = "It leaves out some threads or blocks, so write `for i in T.thread_binding(...)`."

    def __repr__(self) -> str:
        return "a loop"


class _WholeAxis(Value, GeneratedLoop):
    def __init__(self, trace: Callable[[], Iterator[Value]], index: Value) -> None:
        Value.__init__(self, index.expr, index.wide, is_index=index.is_index)
        GeneratedLoop.__init__(self, trace, runs_once=True)


def sync_warp(mask: object = None) -> None:
    """Wait for the warp's other lanes."""
    tracer().emit(Barrier("warp"))


def sync_grid() -> None:
    """Wait for all blocks. Tiles and variables keep their contents across it."""
    tracer().emit(Barrier("grid"))


def thread_return(span: object = None) -> None:
    """End this thread."""
    tracer().emit(Exit())


def _exchanged(value: object, make: Callable[[Var, Any], Shuffle | ThreadReduce]) -> Value:
    tracer().settle()
    offered = as_value_or_vector(value)
    result = tracer().unnamed(Var("exchanged", offered.expr.dtype))
    tracer().emit(make(result, offered.expr))
    return of_same_type(offered, result)


def _shuffle(value: object, width: object, pick: Callable[[Value, int], Any]) -> Value:
    """`pick` gives the source's place from this lane's, both counted from the start of this lane's group."""
    size, thread = as_static_int(width, "a shuffle's `width`"), _thread()
    if size not in (1, 2, 4, 8, 16, 32, 64):
        raise CompileError(f"a shuffle's `width` is a power of two up to the warp's size, not {size}")
    source = thread - thread % size + pick(thread % size, size)
    if (threads := math.prod(current_grid().threads)) % max(size, WARP):
        source = select((source < threads).expr, source, thread)
    (number,) = tracer().freeze(as_index(source, "a lane"))
    return _exchanged(value, lambda var, offered: Shuffle(var, offered, number, max(size, WARP)))


def shfl_sync(value: object, srcLane: Any, width: int = WARP, mask: object = ALL_LANES) -> Value:
    """The value in lane `srcLane` of this lane's group of `width`."""
    return _shuffle(value, width, lambda lane, size: convert(srcLane, INT32) % size)


def _relative(move: Callable[[Value, Value], Value], reach_back: bool = False) -> Callable[..., Value]:
    def function(value: object, delta: Any, width: int = WARP, mask: object = ALL_LANES) -> Value:
        """The value in another lane; a lane whose partner is past its group's edge keeps its own."""

        def pick(lane: Value, size: int) -> Value:
            if reach_back:  # An exclusive-or works on the lane's number in the warp, and may read an earlier group.
                own = _thread() % max(size, WARP)
                partner = move(own, convert(delta, INT32) % max(size, WARP)) - (own - lane)
                return select((partner < size).expr, partner, lane)
            partner = move(lane, convert(delta, INT32))
            return select(((partner >= 0) & (partner < size)).expr, partner, lane)

        return _shuffle(value, width, pick)

    return function


shfl_down, shfl_up = _relative(partial(binary, Op.ADD)), _relative(partial(binary, Op.SUB))
shfl_xor = _relative(partial(binary, Op.XOR), reach_back=True)


def tvm_warp_shuffle(mask: object, value: object, warp_id: object, width: int, warp_size: int) -> Value:
    """An older spelling of `T.shfl_sync`."""
    return shfl_sync(value, warp_id, width)


def _mask_first(shuffle: Callable[..., Value]) -> Callable[..., Value]:
    def function(mask: object, value: object, offset: object, width: int, warp_size: int) -> Value:
        """An older spelling of a shuffle."""
        return shuffle(value, offset, width)

    return function


tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(_mask_first, (shfl_up, shfl_down))


def _over_threads(op: Op, value: object, width: int = WARP, stride: int = 1) -> Value:
    kind = as_value(value).expr.dtype
    if op in (Op.AND, Op.OR) and kind.is_float:
        raise CompileError(f"a bitwise reduction takes integers, not {kind}")
    if kind is BOOL and op not in (Op.AND, Op.OR):  # As `+` does, this counts them.
        value = convert(value, INT32)

    def reduced(part: object) -> Value:
        return _exchanged(part, lambda var, offered: ThreadReduce(var, offered, op, width, stride))

    if kind.is_float and op in (Op.MIN, Op.MAX):  # As in T.reduce_max, nothing but NaN gives the starting value.
        total = reduced(binary(op, convert(value, kind.working), Value(build.reduction_identity(op, kind.working))))
        return Value(build.reduction_result(op, total.expr, kind))
    return reduced(value)


def _over_warp(op: Op) -> Callable[[object], Value]:
    def function(value: object) -> Value:
        """The value combined over the warp, in every lane."""
        return _over_threads(op, value)

    return function


_COMMUTATIVE = (Op.ADD, Op.MAX, Op.MIN, Op.AND, Op.OR)
warp_reduce_sum, warp_reduce_max, warp_reduce_min, warp_reduce_bitand, warp_reduce_bitor = map(_over_warp, _COMMUTATIVE)


def ballot_sync(predicate: object, mask: Any = ALL_LANES) -> Any:
    """A uint64 with the bit of each lane in `mask` whose predicate holds."""
    bit = convert(Value(as_condition(predicate)), UINT32) << convert(get_lane_idx(), UINT32)
    return convert(_over_threads(Op.OR, bit) & convert(mask, UINT32), UINT64)


def ballot(predicate: object) -> Any:
    """`T.ballot_sync` of all lanes."""
    return ballot_sync(predicate)


def activemask() -> Any:
    """A uint64 with the bit of each lane that gets here."""
    return ballot_sync(True)


def tvm_warp_activemask() -> Value:
    """`T.activemask`, as a uint32."""
    return convert(activemask(), UINT32)


def any_sync(predicate: object, mask: Any = ALL_LANES) -> Any:
    """Whether the predicate holds in some lane of `mask`."""
    return ballot_sync(predicate, mask) != 0


def all_sync(predicate: object, mask: Any = ALL_LANES) -> Any:
    """Whether the predicate holds in every lane of `mask`."""
    return ballot_sync(Value(build.negate(as_condition(predicate))), mask) == 0


def syncthreads_count(predicate: object) -> Value:
    """`T.sync_threads`, which gives each thread the number of them whose predicate holds."""
    vote = Value(as_condition(predicate))
    sync_threads()
    return _over_threads(Op.ADD, vote, math.prod(current_grid().threads))


def syncthreads_or(predicate: object) -> Any:
    """`T.sync_threads`, which tells each thread whether the predicate holds in any."""
    return syncthreads_count(predicate) != 0


def syncthreads_and(predicate: object) -> Any:
    """`T.sync_threads`, which tells each thread whether the predicate holds in all."""
    return syncthreads_count(Value(build.negate(as_condition(predicate)))) == 0


def tvm_storage_sync(storage_scope: str) -> None:
    """An older spelling of the barrier of a "warp", of a block's "shared" memory, or of the "global" grid."""
    barriers: dict[str, Callable[[], None]] = {
        "warp": sync_warp,
        "shared": sync_threads,
        "shared.dyn": sync_threads,
        "global": sync_grid,
    }
    if storage_scope not in list(barriers):
        raise CompileError(f"T.tvm_storage_sync takes one of {', '.join(barriers)}, not {storage_scope!r}")
    barriers[storage_scope]()


@dataclass
class comm_reducer:
    """The operator of the `tvm_thread_allreduce` calls under a `T.attr`."""

    combiner: Callable[[Any, Any], Any]
    identity: Sequence[object]


@contextmanager
def attr(node: object, attr_key: str, value: object) -> Iterator[None]:
    """Names the reducer for the statements inside. Any other attribute is a hint."""
    outer = tracer().combiner
    tracer().combiner = node.combiner if isinstance(node, comm_reducer) else outer
    yield
    tracer().combiner = outer


def evaluate(value: object) -> None:
    """Does nothing more: a call has had its effect by the time that this gets its result."""


def tvm_thread_allreduce(
    count: object, value: object, condition: object, out_element: Element, *thread_indices: Value, dtype: object = None
) -> None:
    """Reduce along axes of the threads, into `out_element` in each of them."""
    combiner, kind = tracer().combiner, as_value(value).expr.dtype
    probes = (Var("a", kind), Var("b", kind))
    combined = combiner and as_value(combiner(*map(Value, probes))).expr
    if not isinstance(combined, Apply) or combined.op not in _COMMUTATIVE or set(combined.args) != set(probes):
        raise CompileError("T.tvm_thread_allreduce needs an enclosing T.attr whose reducer is a sum, max, min, & or |")
    own = [index.wide for index in get_thread_bindings()]
    axes = sorted(own.index(index.wide) for index in thread_indices if isinstance(index, Value) and index.wide in own)
    if not axes or axes != list(range(axes[0], axes[0] + len(thread_indices))):
        raise CompileError("T.tvm_thread_allreduce reduces along thread indices, which must be neighbouring axes")
    extents, identity = get_thread_extents(), Value(build.reduction_identity(combined.op, kind))
    offered = select(as_condition(condition), value, identity)
    width, stride = math.prod(extents[axis] for axis in axes), math.prod(extents[: axes[0]])
    point("T.tvm_thread_allreduce", out_element).store(_over_threads(combined.op, offered, width, stride))


def pdl_sync() -> None:
    """Nothing to do: a launch starts only when the one before it has finished."""


pdl_trigger = pdl_sync
