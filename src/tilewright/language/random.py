"""Random numbers: a Philox4x32-10 stream in each thread, with the same words as cuRAND's.

A stream lives in local arrays. A `T.Parallel` that draws from it therefore deals its iterations out to the threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, WholeBuffer
from tilewright.frontend.loops import Grid, current_grid, only_if
from tilewright.frontend.names import snapshot
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_integer, convert, describe, select
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, UINT32, UINT64, DType
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Alloc
from tilewright.language.math import cos, log, sin, sqrt

_PHILOX = "curandStatePhilox4_32_10_t"
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _named(value: Value) -> Value:
    """Each round uses the one before it twice, so without names the expression would double with each."""
    return Value(tracer().let(value.expr, "philox"))


def _halves(wide: Value) -> tuple[Value, Value]:
    return convert(wide, UINT32), convert(wide >> 32, UINT32)


def _philox(block: Value, sequence: Value, seed: Value) -> list[Value]:
    """The four words of one block of a sequence."""
    counter = [*_halves(block), *_halves(sequence)]
    for number in range(_ROUNDS):
        keys = [key + convert(number * step, UINT32) for key, step in zip(_halves(seed), _KEY_STEPS, strict=True)]
        (low_p, high_p), (low_q, high_q) = (
            _halves(_named(convert(word, UINT64) * multiplier))
            for word, multiplier in zip(counter[::2], _MULTIPLIERS, strict=True)
        )
        counter = [high_q ^ counter[1] ^ keys[0], low_q, high_p ^ counter[3] ^ keys[1], low_p]
    return counter


def _thread_array(name: str, size: int, dtype: DType) -> WholeBuffer:
    """It lasts to the end of the launch, whichever loop or branch is being traced."""
    buffer, active = Buffer(name, (build.index(size),), dtype, "local"), tracer()
    launch = next(scope for scope in active.scopes if scope.kind == "launch")
    launch.statements.append(Alloc(buffer, location=active.here()))
    return WholeBuffer(buffer)


def _at(array: WholeBuffer, position: int) -> Element:
    return Element(array, (build.index(position),))


class _Stream:
    """A block's four words are computed when the first of them is drawn."""

    def __init__(self) -> None:
        self._key = _thread_array("rng_key", 2, UINT64)
        self._block = _thread_array("rng_block", 1, UINT64)
        self._next_word = _thread_array("rng_next_word", 1, UINT32)
        self._words = _thread_array("rng_words", 4, UINT32)
        self._is_stale = _thread_array("rng_is_stale", 1, BOOL)
        self._spares = {kind: _thread_array("rng_spare_normal", 1, kind) for kind in (FLOAT32, FLOAT64)}
        """The second number of the last Box-Muller pair, or NaN once that has been drawn."""

    def start(self, seed: Value, sequence: Value, offset: Value) -> None:
        self._key[0], self._key[1] = seed, sequence
        self._block[0], self._next_word[0], self._is_stale[0] = offset >> 2, offset & 3, True
        for position in range(4):
            self._words[position] = 0
        for spare in self._spares.values():
            spare[0] = math.nan

    def word(self) -> Value:
        with only_if(_at(self._is_stale, 0).expr):
            block, seed, sequence = map(snapshot, (_at(self._block, 0), _at(self._key, 0), _at(self._key, 1)))
            for position, word in enumerate(_philox(block, sequence, seed)):
                self._words[position] = word
            self._block[0] = block + 1
        # Constant subscripts keep the words in registers.
        position, word = snapshot(_at(self._next_word, 0)), _at(self._words, 3)
        for candidate in range(3):
            word = select((position == candidate).expr, _at(self._words, candidate), word)
        drawn: Value = snapshot(word, "drawn")
        self._next_word[0], self._is_stale[0] = (position + 1) & 3, position == 3
        return drawn

    def normal(self, kind: DType, radius_and_angle: Callable[[_Stream], tuple[Value, Value]]) -> Value:
        spare, drawn = self._spares[kind], _thread_array("rng_normal", 1, kind)
        drawn[0], spare[0] = _at(spare, 0), math.nan
        with only_if((_at(drawn, 0) != _at(drawn, 0)).expr):
            radius, angle = radius_and_angle(self)
            drawn[0], spare[0] = sin(angle) * radius, cos(angle) * radius
        result: Value = snapshot(_at(drawn, 0), "drawn")
        return result


_streams: WeakKeyDictionary[Grid, _Stream] = WeakKeyDictionary()


def _stream(operation: str) -> _Stream:
    if (stream := _streams.get(current_grid())) is None:
        raise CompileError(f"{operation} has no stream to draw from", "Call T.rng_init(seed) earlier in this T.Kernel.")
    return stream


def rng_init(seed: object, seq: object = None, off: object = 0, generator: str = _PHILOX) -> None:
    """Start this thread's stream at word `off` of sequence `seq`.

    By default `seq` is the thread's number in the grid, counting only the first axes of the threads and the blocks.
    """
    if generator != _PHILOX:
        raise CompileError(f"T.rng_init does not have the generator {describe(generator)}", f'Use "{_PHILOX}".')
    grid = current_grid()
    if seq is None:
        seq = grid.thread_index(0) + grid.indices[0] * grid.threads[0]
    given = {"seed": seed, "seq": seq, "off": off}
    start = [snapshot(convert(as_integer(value, f"T.rng_init's `{name}`"), UINT64)) for name, value in given.items()]
    if grid not in _streams:
        _streams[grid] = _Stream()
    _streams[grid].start(*start)


def rng_rand() -> Value:
    """The next word of this thread's stream, as a uint32."""
    return _stream("T.rng_rand").word()


def _centred(integer: Value, step: float, kind: DType) -> Any:
    """The middle of the `integer`-th interval of that width."""
    return convert(integer, kind) * step + step / 2


def _radius(uniform: Value) -> Value:
    return _named(sqrt(-2.0 * log(uniform)))


def _polar_float32(stream: _Stream) -> tuple[Value, Value]:
    turn = float(np.float32(math.tau))
    radius = _radius(_centred(stream.word(), 2.0**-32, FLOAT32))
    return radius, _centred(stream.word(), turn * 2.0**-32, FLOAT32)


def _polar_float64(stream: _Stream) -> tuple[Value, Value]:
    first, second = (convert(stream.word(), UINT64) ^ convert(stream.word(), UINT64) << 21 for _ in range(2))
    return _radius(_centred(first, 2.0**-53, FLOAT64)), _centred(second, 2.0**-52, FLOAT64) * math.pi


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Any:
    """The next float32 or float64 of this thread's stream: "uniform" in (0, 1], or standard "normal"."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise CompileError(
            f'T.rng_rand_float takes `bit` 32 or 64 and `dist` "uniform" or "normal", not {bit!r} and {dist!r}'
        )
    stream = _stream("T.rng_rand_float")
    if dist == "normal":
        return stream.normal(FLOAT32, _polar_float32) if bit == 32 else stream.normal(FLOAT64, _polar_float64)
    word = stream.word()
    return _centred(word, 2.0**-32, FLOAT32) if bit == 32 else (convert(word, FLOAT64) + 1) * 2.0**-32
