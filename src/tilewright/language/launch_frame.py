"""The open `T.Kernel` as an object."""

from __future__ import annotations

import math

from tilewright.frontend.tracer import is_tracing, tracer
from tilewright.language import loops, threads


class KernelLaunchFrame:
    """`T.KernelLaunchFrame.Current()` has the language's functions of the grid and its threads as methods."""

    @classmethod
    def Current(cls) -> KernelLaunchFrame | None:
        return cls() if is_tracing() and tracer().grid else None

    get_block_binding = staticmethod(loops.get_block_binding)
    get_block_bindings = staticmethod(loops.get_block_bindings)
    get_block_extent = staticmethod(loops.get_block_extent)
    get_block_extents = staticmethod(loops.get_block_extents)
    get_thread_binding = staticmethod(threads.get_thread_binding)
    get_thread_bindings = staticmethod(threads.get_thread_bindings)
    get_thread_extent = staticmethod(threads.get_thread_extent)
    get_thread_extents = staticmethod(threads.get_thread_extents)

    def get_num_threads(self) -> int:
        return math.prod(self.get_thread_extents())

    num_threads = property(get_num_threads)
    blocks = property(lambda self: self.get_block_bindings())
    threads = property(lambda self: self.get_thread_bindings())
