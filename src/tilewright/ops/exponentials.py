"""What makes the exponentials of softmax and attention quick."""

from __future__ import annotations

import math

import tilewright.language as T

LOG2_E = math.log2(math.e)
"""exp(x) is exp2(x * LOG2_E), and the factor often folds into another."""


def approximate_for(dtype: str) -> None:
    """A GPU's own exponential is several times faster, and errs by far less than a 16-bit result can show."""
    T.annotate_pass_configs({"tl.enable_fast_math": T.dtype(dtype).bits == 16})
