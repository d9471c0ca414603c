"""How far a thread's code may be unrolled. LLVM's time grows faster than the length of a stretch with no branch."""

from __future__ import annotations

import math
from collections.abc import Collection

from tilewright.analysis.cost import instruction_count
from tilewright.ir import statements as s
from tilewright.targets.gpu.context import Context

MOST_ELEMENTS = 1024
"""Of a fragment, in one thread."""

_MOST_OPERATIONS = 40_000
_USUAL_RUN = 8


def can_unroll(loop: s.Parallel, axes: Collection[int | None], context: Context) -> bool:
    """Along these axes, as it must be to name registers. The other axes may take all of a warp's lanes."""
    sizes = [context.all_loops.interval(extent)[1] for extent in loop.extents]
    along, across = (math.prod(n for axis, n in enumerate(sizes) if (axis in axes) is side) for side in (True, False))
    iterations = along * min(across, _USUAL_RUN * context.architecture.lanes) // context.threads
    return iterations <= 1 or (
        iterations <= MOST_ELEMENTS and iterations * instruction_count(loop.body) <= _MOST_OPERATIONS
    )
