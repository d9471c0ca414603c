"""The meaning of each instruction, a family to a file. Importing a family registers it with the decoder."""

from tilewright.sim.ptx.instructions import (  # noqa: F401
    arithmetic,
    async_copies,
    atomics,
    barriers,
    bits,
    bulk_copies,
    calls,
    comparisons,
    control,
    conversions,
    loads,
    mbarriers,
    mma,
    moves,
    warps,
    wgmma,
)
