"""Statements. Each declares the regions that it reads and writes; `traversal` finds its other parts from its fields.

A name that a `Binding` or a `Declaration` makes is visible to the end of its block. Every loop counts from zero in
steps of one. Extents and origins hold no loads, so they mean the same wherever their variables are visible.

Each of a block's threads runs the block's statements, in step. One that is the same for all of them counts once,
unless it is atomic. A `Parallel` or a tile operation is done once, together, by the threads that reach it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from tilewright.caching import cached_property
from tilewright.errors import Location
from tilewright.ir import build
from tilewright.ir.dtypes import DType
from tilewright.ir.expressions import LOWERED, Buffer, CachePolicy, Expr, Load, Var
from tilewright.ir.layouts import Layout
from tilewright.ir.operators import Op

WARP = 32
"""The lanes of the language's warp, whatever the hardware's has."""
FULLY = 1 << 16
"""The `unroll_factor` that asks for a copy of the body for every iteration, where their number is a constant."""


@dataclass(frozen=True, init=False)
class Region:
    """A box in a buffer, seen as an array of `shape` whose n-th axis runs along the buffer's axis `axes[n]`.

    With origin (b, r, c), axes (2, 1) and shape (32, 16), element (i, j) is `buffer[b, r + j, c + i]`. So a
    transposition is a permutation of `axes`, and no operation needs a flag for it. A region may reach outside its
    buffer: there it reads as the safe value, and writes are dropped.
    """

    buffer: Buffer
    origin: tuple[Expr, ...]
    axes: tuple[int, ...] = ()
    shape: tuple[Expr, ...] = ()
    cache: CachePolicy | None = field(default=None, compare=False)

    def __init__(
        self,
        buffer: Buffer,
        origin: tuple[Expr, ...],
        axes: tuple[int, ...] = (),
        shape: tuple[Expr, ...] = (),
        cache: CachePolicy | None = None,
    ) -> None:
        """A frozen dataclass's own is three times as slow, and regions are made all the time."""
        vars(self).update(buffer=buffer, origin=origin, axes=axes, shape=shape, cache=cache)

    @staticmethod
    def of(load: Load) -> Region:
        return Region(load.buffer, load.indices, cache=load.cache)

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        rank = len(buffer.shape)
        return Region(buffer, (build.ZERO,) * rank, tuple(range(rank)), buffer.shape)

    @property
    def extents(self) -> tuple[Expr, ...]:
        """The box's size along each axis of the buffer."""
        sizes = dict(zip(self.axes, self.shape, strict=True))
        return tuple([sizes.get(axis, build.ONE) for axis in range(len(self.origin))])

    @property
    def is_whole(self) -> bool:
        return self.extents == self.buffer.shape and all(start is build.ZERO for start in self.origin)

    def indices(self, position: Sequence[Expr]) -> tuple[Expr, ...]:
        """The buffer's indices for an element of the region."""
        if not self.axes and not position:
            return self.origin
        offsets = dict(zip(self.axes, position, strict=True))
        return tuple([build.add(at, offsets[axis]) if axis in offsets else at for axis, at in enumerate(self.origin)])

    def load(self, position: Sequence[Expr] = ()) -> Load:
        return Load(self.buffer, self.indices(position), self.cache)

    def store(self, position: Sequence[Expr], value: Expr, location: Location | None) -> Store:
        converted = build.cast(value, self.buffer.dtype)
        return Store(self.buffer, self.indices(position), converted, self.cache, location=location)

    def under(self, stack: Buffer, layer: Expr) -> Region:
        """The same box in one layer of a buffer with an extra leading axis."""
        return replace(self, buffer=stack, origin=(layer, *self.origin), axes=tuple(axis + 1 for axis in self.axes))

    def part(self, axis: int, start: Expr, length: int) -> Region:
        """So many elements from `start` on, along one of the region's own axes."""
        corner = [start if n == axis else build.ZERO for n in range(len(self.shape))]
        shape = (*self.shape[:axis], build.index(length), *self.shape[axis + 1 :])
        return replace(self, origin=self.indices(corner), shape=shape)

    def permuted(self, order: Sequence[int]) -> Region:
        return replace(self, axes=tuple(self.axes[n] for n in order), shape=tuple(self.shape[n] for n in order))

    def in_range(self) -> Expr:
        """The condition that no part lies outside the buffer."""
        return build.all_of(
            condition
            for start, extent, size in zip(self.origin, self.extents, self.buffer.shape, strict=True)
            for condition in (build.at_most(0, start), build.at_most(start, build.sub(size, extent)))
        )


@dataclass(frozen=True, eq=False)
class Stmt:
    location: Location | None = field(default=None, kw_only=True)

    @property
    def reads(self) -> tuple[Region, ...]:
        """The regions that this statement reads, apart from the loads in its expressions and nested blocks."""
        return ()

    @property
    def writes(self) -> tuple[Region, ...]:
        return ()

    @property
    def binds(self) -> Var | None:
        """The variable that this statement defines for the rest of its block."""
        return None

    @property
    def counters(self) -> tuple[tuple[Var, Expr], ...]:
        """The variables that count up to an extent inside this statement."""
        return ()


class Block(tuple[Stmt, ...]):
    """Statements that run in order. Walks keep in it what they have found."""


@dataclass(frozen=True, eq=False)
class Binding(Stmt):
    var: Var
    value: Expr

    @property
    def binds(self) -> Var:
        return self.var


@dataclass(frozen=True, eq=False)
class Let(Binding):
    pass


@dataclass(frozen=True, eq=False)
class Shuffle(Binding):
    """`value` as the thread numbered `source`, in the same aligned run of `width` threads, has it."""

    source: Expr
    width: int = 32


@dataclass(frozen=True, eq=False)
class ThreadReduce(Binding):
    """`value` combined over those that get here of a group of `width` threads, whose numbers are `stride` apart."""

    op: Op
    width: int
    stride: int = 1

    def group(self, thread: Expr) -> Expr:
        """The number of the first thread in a thread's group."""
        span = self.stride * self.width
        return build.add(build.mul(build.floordiv(thread, span), span), build.floormod(thread, self.stride))


@dataclass(frozen=True, eq=False)
class Declaration(Stmt):
    """Makes a buffer visible for the rest of its block."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Alloc(Declaration):
    """Fresh memory with undefined contents."""


@dataclass(frozen=True, eq=False)
class Attach(Declaration):
    """A tensor at a raw address. It may overlap any other."""

    address: Expr


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Dropped where any index is outside its axis."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    cache: CachePolicy | None = None

    @cached_property
    def writes(self) -> tuple[Region, ...]:
        return (Region(self.buffer, self.indices, cache=self.cache),)


MemoryOrder = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]


@dataclass(frozen=True, eq=False)
class Update(Stmt):
    """Combines `value` into an element that other iterations or threads may be updating too."""

    op: Op | Literal["load", "store"]
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    @property
    def reads(self) -> tuple[Region, ...]:
        return (Region(self.buffer, self.indices),)

    @property
    def writes(self) -> tuple[Region, ...]:
        return () if self.op == "load" else self.reads


@dataclass(frozen=True, eq=False)
class Atomic(Update):
    """An indivisible access. `var` gets the old value, or the safe one if out of range.

    A store with a `var` is an exchange. One that also has `expected` leaves an integer that differs from that as it is.
    """

    var: Var | None = None
    order: MemoryOrder = "relaxed"
    expected: Expr | None = None

    @property
    def only_stores(self) -> bool:
        return self.op == "store" and self.var is None and self.expected is None

    @property
    def binds(self) -> Var | None:
        return self.var


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = field(default_factory=Block)


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """A serial loop. `num_stages` marks a `T.Pipelined` one, and asks for that many iterations' copies in flight.

    `unroll_factor` asks a GPU for that many copies of the body. Without one, the target chooses.
    """

    var: Var
    extent: Expr
    body: Block
    num_stages: int | None = None
    unroll_factor: int | None = None

    @property
    def counters(self) -> tuple[tuple[Var, Expr], ...]:
        return ((self.var, self.extent),)


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    """Leave the innermost `For` or `While`, which is never outside a `Parallel` that holds this statement."""


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    """End this iteration of the innermost `For`, `While` or `Parallel`."""


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    condition: Expr
    message: str


@dataclass(frozen=True, eq=False)
class Exit(Stmt):
    """End this thread."""


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """Wait for the others. A block's is for every thread of the role that has not ended, or for `count` of them."""

    among: Literal["warp", "block", "grid"]
    count: int | None = None

    @property
    def requirement(self) -> str:
        return f"{'all' if self.count is None else self.count} threads of the block reach this barrier together"


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """`text` is a format with a place for each value."""

    text: str
    values: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Independent iterations, in any order. The body holds no tile operation."""

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block

    @cached_property
    def counters(self) -> tuple[tuple[Var, Expr], ...]:
        return tuple(zip(self.vars, self.extents, strict=True))


@dataclass(frozen=True, eq=False)
class DistributedLoop(Parallel):
    """A parallel loop whose iterations a layout deals out to a GPU's threads, in as many rounds as it takes.

    With `in_replicas`, all the threads that share an iteration run it, and only the first has effects on memory.
    """

    layout: Layout
    in_replicas: bool


@dataclass(frozen=True, eq=False)
class Group(Stmt):
    """Runs its body once. Each kind says what else a target may do with it."""

    body: Block

    is_asynchronous: ClassVar[bool] = False
    """Whether what it writes is undefined until a later statement waits for it."""


@dataclass(frozen=True, eq=False)
class PipelinePart(Group):
    """A part of a `Pipeline`'s body that its schedule moves to another iteration. The rest is the consumer."""


@dataclass(frozen=True, eq=False)
class Producer(PipelinePart):
    """Fills the tiles. It may use the loop's counter, but nothing that the rest of the loop computes."""


@dataclass(frozen=True, eq=False)
class Pipeline(For):
    """A loop whose `Producer` may run up to `num_stages - 1` iterations early.

    That is safe because each iteration allocates its own tiles. The node stays whole until a target has its layouts,
    and then `passes/software_pipeline.py` writes its schedule out.
    """

    @property
    def stages(self) -> int:
        return self.num_stages or 0

    @property
    def producer(self) -> Block:
        return self.part(Producer)

    def part(self, kind: type[PipelinePart]) -> Block:
        return Block(stmt for group in self.body if isinstance(group, kind) for stmt in group.body)


Queue = Literal["copies", "stores", "gemms"]
"""Asynchronous work of one kind ends in order: copies into shared tiles, copies out of them, or GEMMs."""


@dataclass(frozen=True, eq=False)
class Async(Group):
    """Starts work, which may touch its shared tiles and tensors at any time until a `Wait` covers its group.

    The group is all that the queue has been given since the last `Async` that `commits`. The body of a copy may also
    fill tiles, and gather with `Parallel`, under conditions. Running it on the spot is always right.
    """

    queue: Queue = "copies"
    commits: bool = True

    is_asynchronous = True


@dataclass(frozen=True, eq=False)
class Wait(Stmt):
    """Let every group of a queue complete but the latest `pending`. It is no barrier.

    It has the effects of the work that it completes: the whole of each tensor and shared tile that is read and written.
    """

    pending: int
    sources: tuple[Region, ...] = ()
    targets: tuple[Region, ...] = ()
    queue: Queue = "copies"
    awaits_writes: bool = field(default=False, metadata=LOWERED)
    """Without it, a GPU waits only until stores have read their tiles."""

    @property
    def reads(self) -> tuple[Region, ...]:
        return self.sources

    @property
    def writes(self) -> tuple[Region, ...]:
        return self.targets


@dataclass(frozen=True, eq=False)
class Unordered(Group):
    """Statements of which none touches what another writes, though their indices may not show that."""


@dataclass(frozen=True, eq=False)
class Prefetch(Stmt):
    """A hint that a region of a tensor will soon be read, or updated."""

    region: Region
    to_write: bool = field(default=False, metadata=LOWERED)


@dataclass(frozen=True, eq=False)
class ScheduleBarrier(Stmt):
    """A hint that the instruction scheduler should move nothing across this point."""


@dataclass(frozen=True, eq=False)
class Transfer(Stmt):
    """Reads one region and writes another."""

    source: Region
    target: Region

    @property
    def reads(self) -> tuple[Region, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Region, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class TileOp(Stmt):
    """An operation on whole regions. It reads all of its operands before it writes."""


@dataclass(frozen=True, eq=False)
class Copy(Transfer, TileOp):
    """Between regions of one shape, converting the elements."""


@dataclass(frozen=True, eq=False)
class Fill(TileOp):
    target: Region
    value: Expr

    @property
    def writes(self) -> tuple[Region, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Gemm(TileOp):
    """`c += a @ b`, or `c = a @ b` where `clear` holds, summed in any order. `a` and `b` convert to `dtype` first.

    The inner size may be known only at run time, and is then at most `max_depth`.
    `live` says that only so many leading rows and columns of `c` are ever used; the rest may get any value.
    With `allows_tf32`, a GPU may cut float32 operands to 10 bits of fraction.
    """

    a: Region
    b: Region
    c: Region
    dtype: DType
    max_depth: int
    clear: Expr = build.FALSE
    live: tuple[Expr, Expr] | None = None
    allows_tf32: bool = False

    @property
    def reads(self) -> tuple[Region, ...]:
        return (self.a, self.b) if self.clear is build.TRUE else (self.a, self.b, self.c)

    @property
    def writes(self) -> tuple[Region, ...]:
        return (self.c,)


@dataclass(frozen=True, eq=False)
class Reduce(TileOp):
    """Combine `source` along its last axis, in any order, after converting it to the target's type.

    Unless `clear` is set, the target's old value takes part. `propagate_nan` makes a NaN win a maximum or minimum.
    With `absolute`, the magnitudes are combined, starting from zero.
    """

    op: Op
    source: Region
    target: Region
    clear: bool = True
    propagate_nan: bool = False
    absolute: bool = False

    @property
    def reads(self) -> tuple[Region, ...]:
        return (self.source,) if self.clear else (self.source, self.target)

    @property
    def writes(self) -> tuple[Region, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Scan(TileOp):
    """An inclusive scan along the last axis, or from its end, in the target's type."""

    op: Op
    source: Region
    target: Region
    reverse: bool

    @property
    def reads(self) -> tuple[Region, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Region, ...]:
        return (self.target,)


MAX_WORKERS = Var("max_workers", limits=(1, 1 << 16), serial=-1)
"""Bound throughout every function, by whatever runs it."""


@dataclass(frozen=True)
class BlockOrder:
    """A preferred order of blocks: along `across` for `width` blocks, then along `down`, then the next such strip."""

    across: int
    down: int
    width: Expr


Progress = Literal["independent", "ordered", "coresident", "serial"]
"""Which blocks of a launch are sure to run while one of them waits.

- `independent`: none. They run in any order.
- `ordered`: they start in order, as many at once as fit. So a block may wait for earlier ones, or for any if all fit.
- `coresident`: all of them, or the launch fails.
- `serial`: none. Each starts when the one before it has ended.
"""


@dataclass(frozen=True, eq=False)
class Launch(Stmt):
    """A grid of blocks. `thread` is a thread's number in its block.

    Blocks are shared out among at most `MAX_WORKERS` workers. Each runs `setup` before its first block, and what that
    allocates lasts from one of its blocks to the next, and into the `teardown` that it runs after its last.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    thread: Var
    setup: Block
    body: Block
    order: BlockOrder | None = None
    progress: Progress = "independent"
    spare_threads: tuple[range, ...] = field(default=(), metadata=LOWERED)
    """These only fill up a GPU's warp, and take part in nothing but parallel loops and tile operations."""
    teardown: Block | None = field(default=None, metadata=LOWERED)

    @property
    def threads(self) -> int:
        assert self.thread.limits
        return self.thread.limits[1] + 1

    @property
    def has_waits(self) -> bool:
        return self.progress in ("ordered", "coresident")

    def position(self, number: Var) -> list[Expr]:
        """In the grid, of the block that is `number`-th in the launch's order. Its limits bound every divisor."""
        assert number.limits
        most, indices = number.limits[1], dict[int, Expr]()
        rest: Expr = number

        def divided(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
            divisor = build.clamp(divisor, 1, most)
            return build.floordiv(dividend, divisor), build.floormod(dividend, divisor)

        if order := self.order:
            across, down = self.extents[order.across], self.extents[order.down]
            width = build.minimum(order.width, across)
            rest, within = divided(rest, build.mul(across, down))
            strip, within = divided(within, build.mul(width, down))
            start = build.mul(strip, width)
            indices[order.down], within = divided(within, build.minimum(width, build.sub(across, start)))
            indices[order.across] = build.add(start, within)
        others = [axis for axis in range(len(self.extents)) if axis not in indices]
        for axis in others:
            rest, indices[axis] = (rest, rest) if axis == others[-1] else divided(rest, self.extents[axis])
        return [indices[axis] for axis in range(len(self.extents))]

    @cached_property
    def counters(self) -> tuple[tuple[Var, Expr], ...]:
        return tuple(zip(self.vars, self.extents, strict=True))


@dataclass(frozen=True, eq=False)
class Function:
    """A whole kernel. Its body runs on the host, where only launches touch memory.

    `sizes` are the variables that the parameters' shapes and strides bind. `disjoint` is the assumption that no
    written tensor overlaps another. With `manual_barriers`, only barriers order the threads' use of shared tiles.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    sizes: tuple[Var, ...]
    body: Block
    location: Location | None = None
    disjoint: bool = False
    manual_barriers: bool = False
    fast_math: bool = False
    """A GPU may use its approximate instructions, and fuse a product with a sum."""
    scratch: tuple[Buffer, ...] = ()
    """Tensors that last for one call, which the runtime provides."""
    pointers: tuple[Var, ...] = ()
    """The scalar parameters that are addresses."""
    unstaged_copies: tuple[tuple[Buffer, Buffer, bool], ...] = ()
    """Two tensors that a loop copies between, and whether each element keeps its index. They must not overlap,
    unless it does and they are one array."""
    independent_blocks: bool = False
    """The author's promise that, however arguments overlap, no block touches what another of its launch writes."""

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return tuple(param for param in (*self.params, *self.scratch) if isinstance(param, Buffer))
