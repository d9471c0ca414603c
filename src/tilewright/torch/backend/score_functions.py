"""FlexAttention's score and mask functions, which come as graphs of scalars, as a `score_mod` of `ops.attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch

import tilewright.language as T
from tilewright.ops.score_mod import TracedScoreMod, traced_with
from tilewright.ops.stand_ins import StandIns
from tilewright.torch.backend.algebra import constant
from tilewright.torch.backend.fusion import Reading
from tilewright.torch.backend.graph import Graph
from tilewright.torch.backend.indexing import Indices
from tilewright.torch.backend.tensors import Apply, Constant, Position, Reader, Tensor, require


@dataclass(frozen=True)
class _Input:
    """A step that reads one of the function's inputs, at the indices that other steps give."""

    position: int
    at: tuple[int, ...]


class ScoreFunction:
    """`captures` are the tensors and sizes that follow the score and its indices among the graph's inputs."""

    def __init__(self, nodes: Any, captures: Sequence[Any]) -> None:
        self.tables = [value for value in captures if isinstance(value, Tensor)]
        self._graph = graph = Graph(nodes, ())
        self._inputs = [
            node for node in nodes.find_nodes(op="placeholder") if isinstance(node.meta["val"], torch.Tensor)
        ]
        for node in nodes.find_nodes(op="get_attr"):
            number, tensor = attrgetter(node.target)(nodes.owning_module), graph.argument(node)
            require(not tensor.shape, "its score function makes a tensor")
            tensor.element = constant(number.item(), tensor.dtype).element
        for node in (*self._inputs, *graph.refusals):
            require(self._subscripts(node), f"its score function has {node.target}")
            graph.argument(node).element = partial(self._read, node)
        (result,) = nodes.output_node().all_input_nodes
        reading = Reading(graph.argument(result))
        require(not reading.root.shape and not reading.columns, "its score function reduces")
        require(not any(tensor.factors for tensor in reading.reads), "its score function has a product")
        self._steps, self._result = reading.steps, reading.result
        self.sizes = [step.index.constant for step in self._steps if isinstance(step, Position)]

    def _subscripts(self, node: Any) -> list[Any]:
        """The input that a node picks from, and the scalars that index its first dimensions; or else nothing."""
        if node in self._inputs:
            return [node]
        if node.target is not torch.ops.aten.index.Tensor or not (earlier := self._subscripts(node.args[0])):
            return []
        is_scalar = (
            x is not None and x.meta["val"].dim() == 0 and x.meta["val"].dtype != torch.bool for x in node.args[1]
        )
        return [*earlier, *node.args[1]] if all(is_scalar) else []

    def _read(self, node: Any, reader: Reader, at: Indices) -> int:
        source, *leading = self._subscripts(node)
        steps = *(reader.read(self._graph.argument(x), ()) for x in leading), *(reader.add(Position(x)) for x in at)
        return reader.add(_Input(self._inputs.index(source), steps))  # type: ignore[arg-type]

    def __call__(self, inputs: Sequence[Any], sizes: Sequence[int]) -> Any:
        values, numbers = list[Any](), iter(sizes)
        for step in self._steps:
            match step:
                case _Input(position, at) if at:
                    pairs = zip(map(values.__getitem__, at), inputs[position].shape, strict=True)
                    value = inputs[position][tuple(T.if_then_else(index < 0, index + n, index) for index, n in pairs)]
                case _Input(position):
                    value = inputs[position]
                case Constant():
                    value = T.cast(step.value, step.dtype)
                case Apply():
                    value = step.evaluate(values.__getitem__)
                case _:
                    value = T.int64(next(numbers))
            values.append(value)
        return values[self._result]


class _Explicit(StandIns):
    """For a function that asks for the stand-ins it needs."""

    def call(self, function: Any, *args: Any) -> Any:
        return function(self, *args)


def masked_score_mod(score: ScoreFunction, mask: ScoreFunction, captured: Sequence[Any]) -> TracedScoreMod:
    """`captured` has the values of both functions' tables, and then those of their sizes."""
    own, count = len(score.tables), len(score.tables) + len(mask.tables)
    sizes = captured[count:]

    def score_mod(stand_ins: StandIns, value: Any, *indices: Any) -> Any:
        tables = list(map(stand_ins.exposed, captured[:count]))
        is_shown = mask((*indices, *tables[own:]), sizes[len(score.sizes) :])
        return T.if_then_else(is_shown, T.float32(score((value, *indices, *tables[:own]), sizes)), -math.inf)

    return traced_with(_Explicit(), score_mod, score_mod.__code__)
