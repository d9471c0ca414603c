"""Numbers that a kernel reads at each call. No plan depends on them, so each call checks them."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import ArgumentError

FLOAT32_MAX = float(np.finfo(np.float32).max)


class Scalar(NamedTuple):
    """An operator's parameter of the `kind` int or float, with its range."""

    operator: str
    name: str
    kind: type
    least: float
    most: float

    def checked(self, value: Any) -> Any:
        is_number = type(value) is self.kind or isinstance(value, Integral if self.kind is int else Real)
        if is_number and self.least <= (number := self.kind(value)) <= self.most:
            return number
        what, least, most = (
            ("an integer", *self[3:]) if self.kind is int else ("a number", *(f"{n:g}" for n in self[3:]))
        )
        raise ArgumentError(f"{self.operator}: `{self.name}`: expected {what} from {least} to {most}, got {value!r}")

    def array_or_number(self, value: Any) -> tuple[Any, Any]:
        """For one that may differ between rows: `(array, 0)` or `(None, number)`. The planner checks an array."""
        if not isinstance(value, (int, float, np.generic)) and hasattr(value, "shape"):
            return value, 0
        return None, self.checked(value)

    @property
    def dtypes(self) -> tuple[str, str]:
        """Those that an array of it may have."""
        return ("int32", "int64") if self.kind is int else ("float32", "float64")
