"""Hints. None changes what a kernel computes, but for fast math and a promise that is broken."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import partialmethod

from tilewright.errors import CompileError
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import describe
from tilewright.ir.statements import ScheduleBarrier


def annotate_pass_configs(configs: Mapping[str, object]) -> None:
    """The function's own `pass_configs`. All keys are hints but those for fast math and for manual barriers."""
    if not isinstance(configs, Mapping):
        raise CompileError(f"T.annotate_pass_configs takes a dict, not {describe(configs)}")
    tracer().fast_math |= bool(configs.get("tl.enable_fast_math"))
    tracer().manual_barriers |= bool(configs.get("tl.disable_thread_storage_sync"))


def annotate_independent_blocks() -> None:
    """A promise that no block touches what another writes, so that they run at once even if arguments overlap."""
    tracer().independent_blocks = True


def schedule_barrier() -> None:
    """On an AMD GPU, no instruction is moved across this point. It is no barrier between threads."""
    tracer().emit(ScheduleBarrier())


def _hint(*args: object, **keywords: object) -> None:
    """A hint for a GPU's code generator."""


use_swizzle = assume = annotate_l2_hit_ratio = annotate_min_blocks_per_sm = annotate_compile_flags = _hint
no_set_max_nreg = disable_warp_group_reg_alloc = annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = _hint
func_attr = annotate_host_mapped_buffers = prefetch_l1 = prefetch_l2 = prefetchu_l1 = _hint
annotate_restrict_buffers = _hint  # Every call checks for overlap anyway.


# A plan for splitting an ordinary kernel into roles. The kernel means the same without it.

annotate_ws_schedule = annotate_ws_pipeline_depth = _hint
WSID = "tl.ws_op_id"
WSSyncKind = Enum("WSSyncKind", "PRODUCER_ACQUIRE PRODUCER_COMMIT CONSUMER_WAIT CONSUMER_RELEASE")


def ws_op(op_id: object) -> AbstractContextManager[None]:
    """Names the statements inside, for a `T.WSSchedule`."""
    return nullcontext()


class WSInstr:
    """A part of a `T.WSSchedule`."""


@dataclass
class WSOpRef(WSInstr):
    id: object


@dataclass
class WSSync(WSInstr):
    kind: object
    pipeline: object
    stage: int = 0

    @classmethod
    def _of_kind(cls, kind: object, pipeline: object, stage: int = 0) -> WSSync:
        return cls(kind, pipeline, stage)

    producer_acquire, producer_commit, consumer_wait, consumer_release = map(partialmethod, [_of_kind] * 4, WSSyncKind)


@dataclass
class WSRole:
    name: object
    _: KW_ONLY
    warps_lo: int
    warps_hi: int
    max_nreg: int = 0


@dataclass
class WSPipeline:
    name: object
    buffers: object
    depth: int


@dataclass
class WSScope:
    id: object
    bodies: object

    ROOT = "tl.ws_scope_root"


@dataclass
class WSSchedule:
    num_warps: int
    roles: object
    pipelines: object
    scopes: object
