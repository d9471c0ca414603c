"""C's math functions, and CUDA's intrinsics for floats. A fast, approximate one gets the accurate function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilewright.frontend.values import Value
from tilewright.frontend.vectors import on_each_lane
from tilewright.language import math, rounding, scalars
from tilewright.language.cuda.declarations import Builtin
from tilewright.language.cuda.integers import average
from tilewright.language.rounding import TO_WHOLE

_Table = dict[str, tuple[int, Callable[..., Any]]]
"""Each function, with the number of its parameters."""


def _from_math(count: int, names: str) -> _Table:
    return {name: (count, getattr(math, name)) for name in names.split()}


def _taking(kind: str, count: int, function: Callable[..., Any]) -> Builtin:
    return Builtin(" ".join([kind] * count), function)


_MATH: _Table = {
    **_from_math(1, "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sin cos tan tanh erf floor ceil trunc nearbyint"),
    **_from_math(2, "pow fmod copysign"),
    **_from_math(1, "asin acos atan sinh cosh asinh acosh atanh"),
    **_from_math(2, "atan2 hypot nextafter"),
    **_from_math(3, "fma"),
    "fabs": (1, math.abs),
    "rint": (1, math.nearbyint),
    "round": (1, partial(math.round, rounding_mode="ties-away-from-zero")),
    "fmin": (2, scalars.min),
    "fmax": (2, scalars.max),
}
_TESTS = _from_math(1, "isnan isinf isfinite")
_FAST = ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "pow")
_ROUNDED: _Table = {
    "add": (2, rounding.ieee_add),
    "sub": (2, rounding.ieee_sub),
    "mul": (2, rounding.ieee_mul),
    "div": (2, rounding.ieee_fdiv),
    "rcp": (1, rounding.ieee_frcp),
    "sqrt": (1, rounding.ieee_fsqrt),
}
_ON_HALVES: _Table = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "fma": (3, math.fma),
    "min": (2, scalars.min),
    "max": (2, scalars.max),
    "abs": (1, abs),
    "neg": (1, operator.neg),
}
_HALF_MATH = ("exp", "exp2", "exp10", "log", "log2", "log10", "sqrt", "rsqrt", "sin", "cos", "tanh")
_HALF_ROUNDING = ("floor", "ceil", "trunc", "rint")


def _families() -> Iterator[tuple[str, Builtin]]:
    for name, entry in (_MATH | _TESTS).items():
        yield name, _taking("any", *entry)
    for name, entry in _MATH.items():
        yield f"{name}f", _taking("float32", *entry)
    for name in _FAST:
        yield f"__{name}f", _taking("float32", *_MATH[name])
    for name, (count, function) in _ROUNDED.items():
        for mode in TO_WHOLE:
            yield f"__f{name}_{mode}", _taking("float32", count, partial(function, rounding_mode=mode))
            yield f"__d{name}_{mode}", _taking("float64", count, partial(function, rounding_mode=mode))
    for name, (count, function) in _ON_HALVES.items():
        yield f"__h{name}", _taking("any", count, function)
        yield f"__h{name}2", _taking("any", count, partial(on_each_lane, function))
    for name in (*_HALF_MATH, *_HALF_ROUNDING):
        yield f"h{name}", Builtin("any", _MATH[name][1])
        yield f"h2{name}", Builtin("any", partial(on_each_lane, _MATH[name][1]))


def _hadd(x: Value, y: Value) -> Any:
    """CUDA has two functions of this name: the sum of halves, and the average of integers."""
    return x + y if x.expr.dtype.is_float else average(x, y)


BUILTINS = {
    **dict(_families()),
    "__hadd": Builtin("any any", _hadd),
    "__hdiv": Builtin("any any", operator.truediv),
    "__h2div": Builtin("any any", partial(on_each_lane, operator.truediv)),
    **{f"__fmaf_{mode}": _taking("float32", 3, partial(rounding.ieee_fmaf, rounding_mode=mode)) for mode in TO_WHOLE},
    "__fma_rn": _taking("float64", 3, math.fma),
    "__frsqrt_rn": Builtin("float32", rounding.ieee_frsqrt),
    "ldexpf": Builtin("float32 int32", math.ldexp),
    "ldexp": Builtin("any int32", math.ldexp),
    "__fdividef": Builtin("float32 float32", operator.truediv),
    "__saturatef": Builtin("float32", lambda x: scalars.clamp(x, 0.0, 1.0)),
}

OPERATORS = {
    **{name: _taking("any", *entry) for name, entry in (_MATH | _TESTS | _from_math(1, "round sigmoid")).items()},
    "popcount": Builtin("any", scalars.popcount),
    "clz": Builtin("any", scalars.clz),
}
"""By TVM's names for them."""
