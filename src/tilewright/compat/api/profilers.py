"""TileLang's checks, with its default tolerances. Tilewright's own have stricter ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from tilewright.errors import ArgumentError
from tilewright.profiling import profiler
from tilewright.profiling.comparison import Tolerance, assert_close
from tilewright.profiling.supply import TensorSupplyType, get_tensor_supply

if TYPE_CHECKING:
    from tilewright.jit.kernel import JITKernel

DEFAULTS = Tolerance(rtol=1e-2, atol=1e-2, max_mismatched_ratio=0.01)


class Profiler(profiler.Profiler):
    _defaults = DEFAULTS

    def __init__(
        self,
        params: Sequence[object],
        result_idx: object,
        supply_type: TensorSupplyType,
        adapter: JITKernel | None = None,
    ) -> None:
        self.params, self.result_idx, self.supply_type, self.adapter = params, result_idx, supply_type, adapter
        if adapter is not None:
            self.with_default_adapter(adapter)

    def __getattr__(self, name: str) -> Any:
        if name in ("func", "_signature", "_latest_used"):
            raise ArgumentError("this profiler has no kernel", "Get one from `kernel.get_profiler()`.")
        raise AttributeError(f"a profiler has no attribute {name!r}")

    @property
    def supply(self) -> Callable[[Any], Any]:
        return get_tensor_supply(self.supply_type)

    def with_default_adapter(self, adapter: JITKernel) -> Self:
        self.adapter = adapter
        super().__init__(adapter, adapter._signature, self.supply_type, adapter._latest_used)
        return self


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    *args: Any,
    **keywords: Any,
) -> None:
    assert_close(tensor_a, tensor_b, rtol, atol, max_mismatched_ratio, *args, **keywords)
