"""The meaning of each instruction, a family to a file. Importing a family registers it with the decoder."""

from tilewright.sim.ptx.instructions import (  # noqa: F401
    arithmetic,
    async_copies,
    atomics,
    barriers,
    bits,
    calls,
    comparisons,
    control,
    conversions,
    loads,
    mma,
    moves,
    warps,
)
