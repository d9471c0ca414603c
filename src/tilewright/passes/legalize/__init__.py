"""From a program as it was written to one in the IR's own terms, with threads, reducers and waits spelled out.

These passes run once, when a kernel is traced. Their result is what the interpreter runs and what `save` stores.
"""

from __future__ import annotations

from tilewright.ir.statements import Function
from tilewright.passes.legalize.annotations import Annotations
from tilewright.passes.legalize.asynchrony import complete_schedule
from tilewright.passes.legalize.bounds import refuse_outside_tiles
from tilewright.passes.legalize.fences import lower_fences
from tilewright.passes.legalize.fragments import assign_fragments
from tilewright.passes.legalize.grid_barriers import lower_grid_barriers
from tilewright.passes.legalize.local_views import merge_local_views
from tilewright.passes.legalize.ordering import order_updates
from tilewright.passes.legalize.reducers import rejoin_updates, resolve_reducers
from tilewright.passes.legalize.roles import recover_roles
from tilewright.passes.legalize.threads import resolve_threads
from tilewright.passes.legalize.waits import choose_progress
from tilewright.passes.manager import on_launches, run_passes


def legalize(function: Function, annotations: Annotations) -> Function:
    passes = [
        on_launches(merge_local_views, annotations.facts),
        on_launches(rejoin_updates, annotations.reducers),
        on_launches(recover_roles, annotations),
        on_launches(assign_fragments),
        on_launches(resolve_threads, annotations),
        refuse_outside_tiles,
        on_launches(order_updates, annotations),
        on_launches(resolve_reducers, annotations.reducers),
        on_launches(complete_schedule),
        on_launches(lower_fences, annotations),
        lower_grid_barriers,
        on_launches(choose_progress),
    ]
    return run_passes(function, passes)
