"""One module for each family of instructions. Importing them fills the decoder's table."""

from tilewright.sim.amdgcn.instructions import (  # noqa: F401
    comparisons,
    control,
    conversions,
    cross_lane,
    division,
    floats,
    integers,
    lds,
    matrix,
    scalar,
    scalar_memory,
    vector_memory,
)
