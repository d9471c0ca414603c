"""`tw.Schedule`: how a kernel is compiled, apart from what it computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, TypeVar, get_args

from tilewright.errors import CompileError

CacheChoice = Literal["auto", "ca", "cg", "cs"]
CACHE_CHOICES: tuple[CacheChoice, ...] = get_args(CacheChoice)
MAX_STAGES = 32

_ORDERS = ("auto", "grouped", "interleaved", "llvm")
_INSTRUCTION_KINDS = ("valu", "salu", "mfma", "vmem", "vmem_read", "vmem_write", "ds", "ds_read", "ds_write")

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Schedule:
    """Options that change a kernel's speed and, but for `tf32`, not its meaning.

    `num_stages` replaces that of every `T.Pipelined`. `coalesce` turns a nest of reduction loops into one loop.
    `load_cache` and `store_cache` are the policy for the accesses to tensors that name none: "ca" keeps at all levels,
    "cg" bypasses the first, "cs" streams, and "auto" follows the reuse. `instruction_order` steers the main loop on AMD
    GPUs: a name, or a list such as `[("valu", 8), ("vmem", 4), ("mfma", 16)]`. `tf32` lets a GPU round the operands of
    a float32 GEMM to TF32. On Hopper, `warp_specialization` gives a pipeline's copies to warps of their own,
    `persistent` lets such a block run several of the grid's, and `tma_stores` hands results to TMA.
    """

    num_stages: int | None = None
    coalesce: bool = True
    load_cache: CacheChoice = "auto"
    store_cache: CacheChoice = "auto"
    instruction_order: str | Sequence[tuple[str, int]] = "auto"
    tf32: bool = False
    warp_specialization: bool = True
    persistent: bool = True
    tma_stores: bool = True

    def __post_init__(self) -> None:
        if self.num_stages is not None:
            if not _is_count(self.num_stages, 0, MAX_STAGES):
                raise CompileError(
                    f"Schedule: `num_stages` is None or an integer from 0 to {MAX_STAGES}, not {self.num_stages!r}"
                )
            object.__setattr__(self, "num_stages", int(self.num_stages))
        for name in ("coalesce", "tf32", "warp_specialization", "persistent", "tma_stores"):
            one_of(f"Schedule: `{name}`", getattr(self, name), (True, False))
        for name in ("load_cache", "store_cache"):
            one_of(f"Schedule: `{name}`", getattr(self, name), CACHE_CHOICES)
        object.__setattr__(self, "instruction_order", _instruction_order(self.instruction_order))


def as_schedule(schedule: object) -> Schedule:
    if schedule is not None and not isinstance(schedule, Schedule):
        raise CompileError(f"`schedule`: expected a tw.Schedule, got {schedule!r}", "Write tw.Schedule(num_stages=2).")
    return schedule or Schedule()


def changed_schedule(base: Schedule, changes: object) -> Schedule:
    """`changes` is a dict of some options, a whole schedule, or None."""
    if not isinstance(changes, Mapping):
        return base if changes is None else as_schedule(changes)
    for name in changes:
        one_of("An option of a schedule", name, tuple(vars(base)))
    return replace(base, **changes)


def one_of(what: str, value: object, choices: tuple[Choice, ...]) -> Choice:
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise CompileError(f"{what} is one of {', '.join(map(repr, choices))}, not {value!r}")


def _is_count(value: object, least: int, most: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most


def _instruction_order(order: object) -> str | tuple[tuple[str, int], ...]:
    if isinstance(order, str) and order in _ORDERS:
        return order
    if isinstance(order, list | tuple) and order and all(map(_is_group, order)):
        return tuple((kind, int(count)) for kind, count in order)
    raise CompileError(
        f"Schedule: `instruction_order` is one of {', '.join(map(repr, _ORDERS))}, or a list of (kind, count) pairs, "
        f"not {order!r}",
        f"The kinds are {', '.join(map(repr, _INSTRUCTION_KINDS))}, and a count is from 1 to 1024.",
    )


def _is_group(group: object) -> bool:
    match group:
        case [str() as kind, count]:
            return kind in _INSTRUCTION_KINDS and _is_count(count, 1, 1024)
    return False
