"""How large a kernel may be. Each limit is far above real use, and turns a hang or a lack of memory into an error."""

MAX_RANK = 32
MAX_SIZE = (1 << 47) - 1
"""No address space holds more, and sums and small multiples of sizes stay far from overflow."""

MAX_THREADS = 1 << 16
MAX_TILE_BYTES = 1 << 28
"""For all the tiles of a block together, with every thread's local arrays."""

MAX_STATEMENTS = 50_000
MAX_EXPANSIONS = 100_000
"""Iterations of unrolled loops and calls of macros, which need not make any statement."""

MAX_NESTING = 48
MAX_MACRO_DEPTH = 64
