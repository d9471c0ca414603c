"""A mixture-of-experts layer as one kernel: routing, each expert's GEMMs on its own tokens, and the weighted sum."""

from numbers import Integral
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import ACTIVATIONS, check_activation
from tilewright.ops.operands import Parameter, show


def moe(
    x: Any,
    router: Any,
    w_up: Any,
    w_down: Any,
    *,
    w_gate: Any = None,
    top_k: int = 2,
    activation: str | None = "silu",
    out: Any = None,
    target: str | None = None,
) -> Any:
    """Each token goes to the `top_k` experts with the greatest `x @ router`, weighted by the softmax of those scores.

    Expert e gives `activation(x @ w_up[e]) @ w_down[e]`, or with a gate `(activation(x @ w_gate[e]) * (x @ w_up[e])) @
    w_down[e]`. `x` is (..., dim), `router` (dim, experts), `w_up` and `w_gate` (experts, dim, hidden), and `w_down`
    (experts, hidden, dim). A tie goes to the lower expert, and no token is dropped.
    """
    return dispatch("moe", _plan, (x, router, w_up, w_down, w_gate), (top_k, activation), out, target)


@T.macro
def _gemms(load: Any, weights: list[Any], at: tuple[Any, ...], columns: int, tile: tiles.Tile) -> list[Any]:
    """The rows that `load(i, k)` gives, times some columns of each of the weights. `at` is (expert, column)."""
    left = T.alloc_shared((tile.rows, tile.depth), weights[0].dtype)
    rights = [T.alloc_shared((tile.depth, columns), left.dtype) for _ in weights]
    results = [T.alloc_fragment((tile.rows, columns), "float32") for _ in weights]
    for result in results:
        T.clear(result)
    for step in T.Pipelined(T.ceildiv(weights[0].shape[-2], tile.depth), num_stages=tile.stages):
        for i, k in T.Parallel(tile.rows, tile.depth):
            left[i, k] = load(i, step * tile.depth + k)
        for weight, right, result in zip(weights, rights, results, strict=True):
            T.copy(weight[(*at[:-1], step * tile.depth, at[-1])], right)
            T.gemm(left, right, result)
    return results


class _Ranking(NamedTuple):
    """For each token, a place in the order of its experts: by falling score, and then by rising number."""

    score: Any
    expert: Any

    @staticmethod
    def allocate(tokens: int) -> "_Ranking":
        return _Ranking(T.alloc_fragment(tokens, "float32"), T.alloc_fragment(tokens, "int32"))

    def fill(self, score: Any, expert: int) -> None:
        T.fill(self.score, score)
        T.fill(self.expert, expert)


def _precedes(score: Any, expert: Any, other_score: Any, other_expert: Any) -> Any:
    return (score > other_score) | ((score == other_score) & (expert < other_expert))


@T.macro
def _find_next(scores: Any, first: Any, experts: int, last: _Ranking, best: _Ranking) -> None:
    """Improve `best` with the experts that come after `last`, among those whose scores start at number `first`."""
    for i in T.Parallel(scores.shape[0]):
        score: Any = T.alloc_var("float32", best.score[i])
        expert: Any = T.alloc_var("int32", best.expert[i])
        for j in T.serial(T.min(scores.shape[1], experts - first)):
            candidate = scores[i, j], first + j
            if _precedes(last.score[i], last.expert[i], *candidate) & _precedes(*candidate, score, expert):
                score, expert = candidate
        best.score[i], best.expert[i] = score, expert


def program(
    x: Parameter,
    router: Parameter,
    up: Parameter,
    down: Parameter,
    gate: Parameter | None,
    y: Parameter,
    top_k: int,
    activation: str | None,
    tile: tiles.Tile,
    width: int,
) -> Any:
    """A token's choice number c is the job `token * top_k + c`. Each expert has a list of its jobs.

    The router scores `width` experts at a time. If that is not all of them, the scores wait in global memory.
    """
    rows, columns = tile.rows, tile.columns

    @T.prim_func
    def moe(X: x.type, Router: router.type, Up: up.type, Down: down.type, Gate: (gate or up).type, Y: y.type):
        tokens, (experts, dim, hidden) = X.shape[0], Up.shape
        Counts, Jobs = T.alloc_global((experts,), "int32"), T.alloc_global((experts, tokens), "int32")
        Odds, Totals = T.alloc_global((tokens, top_k), "float32"), T.alloc_global((tokens,), "float32")
        pieces = T.ceildiv(experts, width)
        Scores: Any = T.alloc_global((tokens, experts), "float32") if pieces > 1 else None
        Hidden, Parts = (
            T.alloc_global((tokens * top_k, hidden), x.dtype),
            T.alloc_global((tokens * top_k, dim), "float32"),
        )

        with T.Kernel(1):
            T.clear(Counts)

        with T.Kernel(T.ceildiv(tokens, rows), threads=tile.threads) as block:
            scores = T.alloc_shared((rows, width), "float32")
            for piece in T.serial(pieces):
                (logits,) = _gemms(lambda i, k: X[block * rows + i, k], [Router], (piece * width,), width, tile)
                for i, j in T.Parallel(rows, width):
                    # A NaN wins, and makes the shares NaN, so that it shows in the result.
                    scores[i, j] = T.if_then_else(T.isnan(logits[i, j]), T.infinity("float32"), logits[i, j])
                if pieces > 1:
                    T.copy(scores, Scores[block * rows, piece * width])

            best, last = _Ranking.allocate(rows), _Ranking.allocate(rows)
            top, total = T.alloc_fragment(rows, "float32"), T.alloc_fragment(rows, "float32")
            last.fill(T.infinity("float32"), -1)
            T.fill(top, -T.infinity("float32"))
            T.clear(total)
            for choice in T.serial(top_k):
                best.fill(-T.infinity("float32"), experts)
                for piece in T.serial(pieces):
                    if pieces > 1:
                        T.copy(Scores[block * rows, piece * width], scores)
                    _find_next(scores, piece * width, experts, last, best)
                for i in T.Parallel(rows):
                    token, expert = block * rows + i, best.expert[i]
                    last.score[i], last.expert[i] = best.score[i], expert
                    top[i] = T.max(top[i], best.score[i])
                    odds = T.exp(best.score[i] - top[i])
                    total[i] += odds
                    if token < tokens:
                        Odds[token, choice] = odds
                        Jobs[expert, T.atomic_add(Counts[expert], 1, return_prev=True)] = token * top_k + choice
            T.copy(total, Totals[block * rows])

        @T.macro
        def jobs_of(expert: Any, block: Any) -> Any:
            """Past the end of the list, a job that is out of range: it reads zeros, and its stores are dropped."""
            jobs = T.alloc_shared(rows, "int32")
            for i in T.Parallel(rows):
                jobs[i] = T.if_then_else(block * rows + i < Counts[expert], Jobs[expert, block * rows + i], -1)
            return jobs

        lists = T.ceildiv(tokens, rows), experts
        with T.Kernel(T.ceildiv(hidden, columns), *lists, threads=tile.threads) as (bx, by, expert):
            if by * rows < Counts[expert]:
                jobs, weights = jobs_of(expert, by), [Gate, Up] if gate else [Up]
                first, *second = _gemms(
                    lambda i, k: X[jobs[i] // top_k, k], weights, (expert, bx * columns), columns, tile
                )
                for i, j in T.Parallel(rows, columns):
                    value = ACTIVATIONS[activation](first[i, j])
                    Hidden[jobs[i], bx * columns + j] = value * second[0][i, j] if gate else value

        with T.Kernel(T.ceildiv(dim, columns), *lists, threads=tile.threads) as (bx, by, expert):
            if by * rows < Counts[expert]:
                jobs = jobs_of(expert, by)
                (part,) = _gemms(lambda i, k: Hidden[jobs[i], k], [Down], (expert, bx * columns), columns, tile)
                for i, j in T.Parallel(rows, columns):
                    Parts[jobs[i], bx * columns + j] = part[i, j]

        with T.Kernel(tokens) as token:
            for j in T.Parallel(dim):
                mixed = T.alloc_var("float32", 0)
                for choice in T.unroll(top_k):
                    mixed += Odds[token, choice] / Totals[token] * Parts[token * top_k + choice, j]
                Y[token, j] = mixed

    return moe


def _plan(call: Call, top_k: Any, activation: str | None) -> Plan:
    x, router, up, down, gate = call.inputs("x router w_up w_down w_gate?")
    check_activation(call, activation)
    if not x.shape or len(up.shape) != 3 or up.shape[1] != x.shape[-1]:
        problem = f"`x` is {show(x.shape)} and `w_up` is {show(up.shape)}"
        raise call.error(problem, "They are (..., dim) and (experts, dim, hidden).")
    experts, dim, hidden = up.shape
    call.require(router, (dim, experts), "(dim, experts)")
    call.require(down, (experts, hidden, dim), "(experts, hidden, dim)")
    call.require(gate, up.shape, "the shape of `w_up`")
    if not isinstance(top_k, Integral) or not 1 <= int(top_k) <= experts:
        raise call.error(f"`top_k`: expected an integer from 1 to the {experts} experts, got {top_k!r}")
    x, y = (matrix.as_rows().contiguous_along(-1) for matrix in (x, *call.outputs(x.dtype, out=x.shape)))
    weights = [weight and weight.contiguous_along(-1, -2) for weight in (router, up, down, gate)]
    source, result = (matrix.declared_strided(["tokens"]) for matrix in (x, y))
    declared = source, *(weight and weight.declared() for weight in weights), result
    tile, width = tiles.moe(call.on_gpu, x.element_bytes), tiles.routed_experts(experts)
    kernel = call.kernel(program, *declared, int(top_k), activation, tile, width)
    return call.plan(kernel, [x, *weights, y])
