"""Drawing a token from logits, with a temperature, top-k and top-p.

Rank the tokens by falling logit, and equals by position. Top-k, top-p and the draw itself each keep the shortest prefix
of that ranking whose count or probability reaches a goal. Nothing is sorted: a bisection finds the prefix's last logit.
"""

import math
import secrets
from collections.abc import Callable
from typing import Any

import tilewright.language as T
from tilewright.dynamo import in_graph
from tilewright.errors import ArgumentError
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import LOG2_E
from tilewright.ops.operands import Parameter, show
from tilewright.ops.scalars import FLOAT32_MAX, Scalar

_TEMPERATURE = Scalar("sample", "temperature", float, 0, FLOAT32_MAX)
_TOP_K = Scalar("sample", "top_k", int, 0, (1 << 63) - 1)
_TOP_P = Scalar("sample", "top_p", float, 0, 1)
_UNIFORM = Scalar("sample", "uniform", float, 0, 1)
_SEED, _OFFSET = (Scalar("sample", name, int, 0, (1 << 64) - 1) for name in ("seed", "offset"))

_SHORT_OF_ONE = 1 - 2.0**-23
"""A goal is lowered by a rounding error, so that 0.8 of ten equal tokens is eight, and no goal exceeds the total."""


@in_graph("new_seed")
def _new_seed() -> int:
    return secrets.randbits(64)


def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    seed: int | None = None,
    offset: int = 0,
    uniform: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """An int32 index into the last axis for each row, drawn from `softmax(logits / temperature)`.

    Only the `top_k` likeliest tokens take part, and of those the fewest that hold `top_p` of their probability. Among
    equals the earlier is likelier. A temperature of 0 takes the likeliest, and a `top_k` of 0 is no limit. These three
    are numbers, or arrays with an entry for each row. A row with a NaN, or with nothing but -inf, gives -1.

    The result is the token, likeliest first, at which the cumulative probability reaches the row's entry in `uniform`.
    By default row r takes word `offset` of Philox's sequence r for `seed`, and with no seed each call takes a new one.
    """
    if uniform is not None and (seed is not None or offset):
        raise ArgumentError("sample: `uniform` leaves no use for `seed` and `offset`", "Give one or the other.")
    arrays, numbers = zip(
        _TEMPERATURE.array_or_number(temperature),
        _TOP_K.array_or_number(0 if top_k is None else top_k),
        _TOP_P.array_or_number(1.0 if top_p is None else top_p),
        strict=True,
    )
    stream = _new_seed() if seed is None else _SEED.checked(seed), _OFFSET.checked(offset)
    return dispatch("sample", _plan, (logits, *arrays, uniform), (), out, target, (*numbers, *stream))


class _Row:
    """One row of logits, read in pieces.

    Each piece keeps the results of its last `split`, which hold until a pivot passes one of its logits. So as a
    bisection narrows, it reads fewer and fewer pieces.
    """

    def __init__(self, Logits: Any, row: Any, width: int) -> None:
        self.Logits, self.row, self.width = Logits, row, width
        self.pieces = T.ceildiv(Logits.shape[1], width)
        self.peaks, self.weights, self.above, self.below = (T.alloc_shared(self.pieces, "float32") for _ in range(4))

    @T.macro
    def reduce(self, piece: Any, *reductions: tuple[Callable[..., None], Callable[[Any], Any]]) -> list[Any]:
        """For each `(reduction, term)`, that reduction of `term(logit)` over a piece."""
        terms = [T.alloc_fragment(self.width, "float32") for _ in reductions]
        results = [T.alloc_fragment(1, "float32") for _ in reductions]
        for j in T.Parallel(self.width):
            logit = T.float32(self.Logits[self.row, piece * self.width + j])
            for (_, term), values in zip(reductions, terms, strict=True):
                values[j] = term(logit)
        for (reduction, _), values, result in zip(reductions, terms, results, strict=True):
            reduction(values, result, dim=0)
        return [result[0] for result in results]

    @T.macro
    def find_peaks(self) -> tuple[Any, Any]:
        """Gives the least of the pieces' peaks, and the greatest. With a NaN in the row, the latter is -inf."""
        lowest, peak, nans = (T.alloc_var("float32", start) for start in (math.inf, -math.inf, 0))
        for piece in T.serial(self.pieces):
            greatest, has_nan = self.reduce(
                piece, (T.reduce_max, lambda x: x), (T.reduce_max, lambda x: T.if_then_else(x != x, 1.0, 0.0))
            )
            self.peaks[piece] = greatest
            lowest, peak, nans = T.min(lowest, greatest), T.max(peak, greatest), nans + has_nan
        return lowest, T.if_then_else(nans > 0, -math.inf, peak)

    def reset(self) -> None:
        """Splits each piece at its peak, which is right for any weights."""
        T.clear(self.weights)
        T.fill(self.above, math.inf)
        T.copy(self.peaks, self.below)

    @T.macro
    def split(self, pivot: Any, weight: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
        """The weight of the logits above a pivot, the least of those, and the greatest of the others."""
        total = T.alloc_var("float64", 0)
        above, below = T.alloc_var("float32", math.inf), T.alloc_var("float32", -math.inf)
        for piece in T.serial(self.pieces):
            if (pivot < self.below[piece]) | (self.above[piece] <= pivot):
                self.weights[piece], self.above[piece], self.below[piece] = self.reduce(
                    piece,
                    (T.reduce_sum, lambda x: T.if_then_else(x > pivot, weight(x), 0.0)),
                    (T.reduce_min, lambda x: T.if_then_else(x > pivot, x, math.inf)),
                    (T.reduce_max, lambda x: T.if_then_else(x > pivot, -math.inf, x)),
                )
            total += self.weights[piece]
            above, below = T.min(above, self.above[piece]), T.max(below, self.below[piece])
        return total, above, below

    @T.macro
    def prefix(
        self, goal: Any, weight: Callable[[Any], Any], least: Any, peak: Any, total: Any
    ) -> tuple[Any, Any, Any]:
        """The shortest prefix that weighs `goal`, within the one that ends at the logit `least` and weighs `total`.

        Gives its last logit, how many tokens it has with that logit, and its weight.
        """
        low, high = T.alloc_var("float32", least), T.alloc_var("float32", peak)
        down_to_low, above_high = T.alloc_var("float64", total), T.alloc_var("float64", 0)
        while low < high:
            middle = low / 2 + T.min(high, FLOAT32_MAX) / 2
            found, above, below = self.split(T.if_then_else((low < middle) & (middle < high), middle, low), weight)
            if found >= goal:
                low, down_to_low = above, found
            else:
                high, above_high = below, found
        each = T.float64(weight(low))
        ties = T.max(T.ceil((goal - above_high) / each), 1)
        return low, ties, T.min(above_high + ties * each, down_to_low)

    @T.macro
    def position(self, logit: Any, rank: Any) -> Any:
        """Where a logit occurs for the `rank`-th time, from 1; or for the last time, if that is sooner."""
        home, rank_there, left = T.alloc_var("int32", 0), T.alloc_var("float64", 1), T.alloc_var("float64", rank)
        for piece in T.serial(self.pieces):
            if (left > 0) & (self.peaks[piece] >= logit):
                (count,) = self.reduce(piece, (T.reduce_sum, lambda x: T.if_then_else(x == logit, 1.0, 0.0)))
                if count > 0:
                    home, rank_there, left = piece, T.min(left, count), left - count
        counts, before = T.alloc_shared(self.width, "int32"), T.alloc_fragment(self.width, "int32")
        for j in T.Parallel(self.width):
            counts[j] = T.if_then_else(self.Logits[self.row, home * self.width + j] == logit, 1, 0)
        T.cumsum(counts, dim=0)
        for j in T.Parallel(self.width):
            before[j] = T.if_then_else(counts[j] < T.int32(rank_there), 1, 0)
        place = T.alloc_fragment(1, "int32")
        T.reduce_sum(before, place, dim=0)
        return home * self.width + place[0]


def program(
    logits: Parameter,
    temperatures: Parameter | None,
    top_ks: Parameter | None,
    top_ps: Parameter | None,
    uniform: Parameter | None,
    tokens: Parameter,
    tile: tiles.Tile,
) -> Any:
    @T.prim_func
    def sample(
        Logits: logits.type,
        Temperatures: (temperatures or tokens).type,
        TopKs: (top_ks or tokens).type,
        TopPs: (top_ps or tokens).type,
        Uniform: (uniform or tokens).type,
        Tokens: tokens.type,
        common_temperature: T.float32,
        common_top_k: T.int64,
        common_top_p: T.float64,
        seed: T.uint64,
        offset: T.uint64,
    ):
        rows, length = Logits.shape
        Draws = Uniform if uniform else T.alloc_global((rows,), "float32")
        T.annotate_unaligned(Temperatures, TopKs, TopPs, Draws, Tokens)
        if not uniform:
            with T.Kernel(rows, threads=1) as r:
                T.rng_init(seed, r, offset)
                Draws[r] = T.rng_rand_float()

        with T.Kernel(rows, threads=tile.threads) as r:
            T.annotate_safe_value({Logits: -T.infinity(logits.dtype)})
            temperature = T.float32(Temperatures[r]) if temperatures else common_temperature
            top_k, top_p = TopKs[r] if top_ks else common_top_k, TopPs[r] if top_ps else common_top_p
            row = _Row(Logits, r, tile.columns)
            (lowest_peak, peak), sharpness = row.find_peaks(), LOG2_E / T.min(temperature, FLOAT32_MAX)

            def odds(x: Any) -> Any:
                return T.if_then_else(x == peak, 1.0, T.exp2((x - peak) * sharpness))

            last: Any = T.alloc_var("float32", peak)
            ties: Any = T.alloc_var("float64", 1)
            if (temperature > 0) & (peak > -math.inf):
                last, ties = -math.inf, 0
                if (top_k > 0) & (top_k < length):
                    row.reset()
                    last = T.if_then_else(top_k <= row.pieces, lowest_peak, last)
                    last, ties, _ = row.prefix(T.float64(top_k), lambda _: 1.0, last, peak, length)
                row.reset()
                above_last, least, _ = row.split(last, odds)
                total = T.alloc_var("float64", above_last + ties * T.float64(odds(last)))
                last = T.if_then_else(last == -math.inf, least, last)
                for step in T.serial(2):
                    share = T.if_then_else(step == 0, T.float64(top_p), T.float64(Draws[r]))
                    if (share < 1) | (step == 1):
                        last, ties, total = row.prefix(T.min(share, 1) * _SHORT_OF_ONE * total, odds, last, peak, total)
            token = row.position(last, ties)
            Tokens[r] = T.if_then_else(peak > -math.inf, token, -1)

    return sample


def _plan(call: Call) -> Plan:
    names = "temperature top_k top_p uniform"
    logits, *arrays = call.inputs("logits temperature? top_k? top_p? uniform?", any_dtype=names)
    if not logits.shape or not 0 < logits.shape[-1] < 1 << 31:
        raise call.error(f"`logits` is {show(logits.shape)}", "Its last axis has from 1 to 2³¹ − 1 tokens.")
    for array, scalar in zip(arrays, (_TEMPERATURE, _TOP_K, _TOP_P, _UNIFORM), strict=True):
        call.require(array, logits.shape[:-1], "one entry for each row of `logits`")
        call.require_dtype(array, *scalar.dtypes)
    (tokens,) = call.outputs("int32", out=logits.shape[:-1])
    vectors = [vector and vector.as_vector() for vector in (*arrays, tokens)]
    logits = logits.as_rows().contiguous_along(-1)
    declared = logits.declared_strided(["rows"]), *(vector and vector.declared(["rows"]) for vector in vectors)
    return call.plan(call.kernel(program, *declared, tiles.sample(call.on_gpu, logits.shape[1])), [logits, *vectors])
