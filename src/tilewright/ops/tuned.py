"""What the tuning file says of an operator's call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.errors import ArgumentError, CompileError
from tilewright.ops.operands import Operand
from tilewright.schedule import Schedule, changed_schedule
from tilewright.tuning import tuning_file
from tilewright.tuning.hardware import Site
from tilewright.tuning.notation import argument_list, spelled, tensor_type

_SIZES = ("rows", "columns", "depth", "threads")


def described(inputs: Iterable[Operand | None], planner: Callable[..., Any], options: Sequence[Any]) -> str:
    """A call's arguments, as the file spells them."""
    tensors = [(x.name, tensor_type(x.dtype, x.shape, None if x.is_contiguous else x.strides)) for x in inputs if x]
    names = list(inspect.signature(planner).parameters)[1:]
    values = (value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value for value in options)
    named = ((name, spelled(value)) for name, value in zip(names, values, strict=True) if value is not None)
    return argument_list([*tensors, *named])


def stored_config(path: str, operator: str, arguments: str, site: Site) -> Mapping[str, Any]:
    entry = tuning_file.read(path).get(tuning_file.Key(f"ops.{operator}", arguments, site.hardware()))
    if entry is None:
        return {}
    try:
        changed_schedule(Schedule(), entry.config.get("schedule"))
        for name, value in entry.config.items():
            if name != "schedule" and (name not in _SIZES or type(value) is not int or value < 1):
                raise CompileError(f'"{name}": {spelled(value)} is not a size of a tile')
    except CompileError as error:
        problem = f"the tuning file {path} has a bad entry for {operator}({arguments}): {error.problem}"
        raise ArgumentError(problem, "Mend it, or run `tilewright tune --again`.") from None
    return entry.config
