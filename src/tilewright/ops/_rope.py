"""Rotary position embedding."""

import math
from numbers import Integral
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.operands import Parameter, show
from tilewright.ops.scalars import FLOAT32_MAX, Scalar

_OFFSET = Scalar("rope", "offset", int, -(1 << 31), (1 << 31) - 1)
_THETA = Scalar("rope", "theta", float, 1 / FLOAT32_MAX, FLOAT32_MAX)
_FACTOR = Scalar("rope", "attention_factor", float, -FLOAT32_MAX, FLOAT32_MAX)


def rope(
    x: Any,
    positions: Any = None,
    *,
    offset: Any = 0,
    theta: float = 10000.0,
    inv_freq: Any = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    attention_factor: float = 1.0,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """Rotates pair j of each head of `x`, which is (batch, head, sequence, dim), by `position * inv_freq[j]`.

    A token's position is `offset`, an integer or one for each batch entry, plus its entry in `positions`, which is
    (sequence,) or (batch, sequence) and by default counts from 0. Pair j is the elements j and `j + rotary_dim / 2`, or
    2j and 2j + 1 if `interleaved`. It is also multiplied by `attention_factor`. Elements past `rotary_dim` are copied.
    `inv_freq` is by default `theta ** (-2j / rotary_dim)`.
    """
    offsets, offset = _OFFSET.array_or_number(offset)
    scalars = offset, math.log2(_THETA.checked(theta)), _FACTOR.checked(attention_factor)
    return dispatch("rope", _plan, (x, positions, offsets, inv_freq), (rotary_dim, interleaved), out, target, scalars)


def program(
    x: Parameter,
    positions: Parameter | None,
    offsets: Parameter | None,
    inv_freq: Parameter | None,
    y: Parameter,
    pairs: int,
    interleaved: bool,
    tile: tiles.Tile,
) -> Any:
    """A block takes `tile.depth` tokens, one at a time. A tile's rows are whole heads."""

    @T.prim_func
    def rope(
        X: x.type,
        Positions: (positions or x).type,
        Offsets: (offsets or x).type,
        InvFreq: (inv_freq or x).type,
        Y: y.type,
        offset: T.int32,
        log2_theta: T.float64,
        factor: T.float32,
    ):
        T.annotate_unaligned(Positions, Offsets)
        batch, heads, tokens, dim = X.shape
        grid = T.ceildiv(heads, tile.rows), T.ceildiv(tokens, tile.depth), batch
        with T.Kernel(*grid, threads=tile.threads) as (bx, by, entry):
            # In float32, an angle at position 100,000 would be wrong in its third decimal.
            revolutions, values = T.alloc_shared(pairs, "float64"), T.alloc_shared((tile.rows, dim), x.dtype)
            cos, sin = T.alloc_shared(pairs, "float32"), T.alloc_shared(pairs, "float32")
            for j in T.Parallel(pairs):
                frequency = T.float64(InvFreq[j]) if inv_freq else T.exp2(T.float64(j) * (-1 / pairs) * log2_theta)
                revolutions[j] = frequency * (1 / math.tau)

            for step in T.serial(T.min(tile.depth, tokens - by * tile.depth)):
                token = by * tile.depth + step
                position = T.float64(Positions[T.min(entry, Positions.shape[0] - 1), token] if positions else token)
                position += T.float64(Offsets[entry] if offsets else offset)
                for j in T.Parallel(pairs):
                    total = position * revolutions[j]
                    angle = T.float32((total - T.round(total)) * math.tau)
                    cos[j], sin[j] = T.cos(angle) * factor, T.sin(angle) * factor
                for i, j in T.Parallel(tile.rows, dim):
                    values[i, j] = X[entry, bx * tile.rows + i, token, j]
                for i, j in T.Parallel(tile.rows, pairs):
                    left, right = (2 * j, 2 * j + 1) if interleaved else (j, j + pairs)
                    a, b = T.float32(values[i, left]), T.float32(values[i, right])
                    values[i, left], values[i, right] = a * cos[j] - b * sin[j], b * cos[j] + a * sin[j]
                for i, j in T.Parallel(tile.rows, dim):
                    Y[entry, bx * tile.rows + i, token, j] = values[i, j]

    return rope


def _plan(call: Call, rotary_dim: Any, interleaved: Any) -> Plan:
    x, positions, offsets, inv_freq = call.inputs(
        "x positions? offset? inv_freq?", any_dtype="positions offset inv_freq"
    )
    call.require_flag("interleaved", interleaved)
    if len(x.shape) != 4:
        raise call.error(f"`x` is {show(x.shape)}", "It is (batch, head, sequence, dim).")
    batch, heads, tokens, dim = x.shape
    if rotary_dim is None:
        rotary_dim = int(2 * inv_freq.size if inv_freq else dim)  # Under `torch.compile` a size may be symbolic.
    if not isinstance(rotary_dim, Integral) or rotary_dim % 2 or not min(dim, 1) <= int(rotary_dim) <= dim:
        problem = f"{rotary_dim!r} of a head's {dim} elements cannot be rotated in pairs"
        raise call.error(problem, "`rotary_dim` is even and positive, and `inv_freq` has half as many entries.")
    pairs = int(rotary_dim) // 2
    call.require(inv_freq, (pairs,), "one entry for each pair")
    call.require_dtype(inv_freq, "float32", "float64")
    call.require(offsets, (batch,), "one entry for each batch entry")
    call.require_dtype(offsets, *_OFFSET.dtypes)
    call.require_dtype(positions, *_OFFSET.dtypes)
    if positions and positions.shape not in ((tokens,), (1, tokens)):
        call.require(positions, (batch, tokens), "(batch, sequence) or (sequence,)")

    x, y = (operand.contiguous_along(-1) for operand in (x, *call.outputs(x.dtype, out=x.shape)))
    positions = positions and positions.reshaped(math.prod(positions.shape[:-1]), tokens).contiguous_along(-1)
    offsets, inv_freq = offsets and offsets.contiguous(), inv_freq and inv_freq.contiguous()
    axes = "batch", None, "tokens"
    declared = (
        x.declared_strided(axes),
        positions and positions.declared_strided(("position_rows", "tokens")),
        offsets and offsets.declared(["batch"]),
        inv_freq and inv_freq.declared(),
        y.declared_strided(axes),
    )
    tile = call.tile(tiles.rope(call.on_gpu, heads, dim), "rows depth")
    kernel = call.kernel(program, *declared, pairs, bool(interleaved), tile)
    return call.plan(kernel, [x, positions, offsets, inv_freq, y])
