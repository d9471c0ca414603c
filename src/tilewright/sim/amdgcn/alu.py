"""Turns a function of arrays into a scalar or vector ALU instruction, in whichever encoding it is written.

A signature such as "u32 mask = u32 u32" gives the types of the results and of the operands, in the order of the text.
A type that is followed by `@` is not in the text: `bool@scc` is that register, and `f32@0` is the first operand again.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from tilewright.sim.amdgcn.architecture import WAVE_SIZE
from tilewright.sim.amdgcn.decoder import HANDLERS, Decoder
from tilewright.sim.amdgcn.operands import SELECTS, Field, Source, Target, Type, denormal_mode, source, target, type_of
from tilewright.sim.amdgcn.slots import SHUFFLED, VGPRS
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.elementwise import Function, Rule
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.registers import Poison, smear

_HALVES = (SELECTS["WORD_0"], SELECTS["WORD_1"])


def define(
    names: str, signature: str, function: Function, rule: Rule | None = None, gfx950: bool = False, **options: Any
) -> None:
    def handler(d: Decoder) -> Step:
        if gfx950:
            d.needs_gfx950()
        return alu(d, signature, function, rule, **options)

    HANDLERS.update(dict.fromkeys(names.split(), handler))


@cache
def _parse(signature: str) -> tuple[list[tuple[Type, str]], int, int]:
    """Each operand's type and place, the number of results, and the number of operands in the text."""
    operands, count = [], 0
    for entry in signature.replace("=", " ").split():
        name, _, place = entry.partition("@")
        operands.append((type_of(name), place or str(count)))
        count += not place
    return operands, len(signature.split("=")[0].split()), count


def alu(
    d: Decoder,
    signature: str,
    function: Function,
    rule: Rule | None = None,
    *,
    keeps_half: bool = False,
    sets_scc: bool = False,
    fields: dict[int, Field] | None = None,
    rounds: bool = False,
) -> Step:
    """A 16-bit result clears the other half of its register, unless it `keeps_half`. With `sets_scc`, SCC tells whether
    the last result is not zero. `fields` replaces op_sel, by the operands' places in the signature. A function that
    `rounds` obeys the rounding mode."""
    operands, results, count = _parse(signature)
    texts = d.operands(count)
    operands = [(type, texts[int(place)] if place.isdigit() else place) for type, place in operands]
    inputs, is_vector = operands[results:], d.name[0] == "v"
    low, high, negate_low, negate_high = [0] * 4, [1] * 4, [0] * 4, [0] * 4
    unused = "PRESERVE" if keeps_half else "PAD"
    if fields is None:
        fields = {}
        if d.encoding == "sdwa":
            selects = {0: "dst_sel", results: "src0_sel", results + 1: "src1_sel"}
            fields = {i: _select(d, name) for i, name in selects.items()}
            unused = d.modifiers.pop("dst_unused", "UNUSED_PRESERVE").removeprefix("UNUSED_")
        elif d.name.startswith(("v_pk_", "v_dot")):
            low, high, negate_low, negate_high = d.bits("op_sel"), d.bits("op_sel_hi", 1), *map(d.bits, _NEGATIONS)
        elif keeps_half or "op_sel" in d.modifiers:
            chosen = d.bits("op_sel")
            halves = {0: chosen[min(len(inputs), 3)]} | dict(enumerate(chosen[: len(inputs)], results))
            fields = {i: _HALVES[half] for i, half in halves.items() if operands[i][0].bits == 16}
    lanes_of: Callable[[AmdBlock, Lanes], Lanes] = AmdBlock.active if is_vector else lambda block, waves: waves
    shuffled = None
    if d.encoding == "dpp":
        if not inputs or inputs[0][0].bits > 32:
            raise Fault("DPP is simulated for 32-bit operands only")
        lanes_of, shuffled = shuffle(d, d.registers(inputs[0][1].strip("-|"), 1, "v")[0]), SHUFFLED
    sources = [
        source(
            d,
            text,
            type,
            fields.get(results + i),
            (low[i], high[i]),
            (negate_low[i], negate_high[i]) if type.packed else (),
            None if i else shuffled,
        )
        for i, (type, text) in enumerate(inputs)
    ]
    files = "va" if is_vector else "s"
    targets = [target(d, text, type, files, fields.get(i), unused) for i, (type, text) in enumerate(operands[:results])]
    types = [type for type, _ in operands[:results]]
    function = _with_output_modifiers(d, function, types[0], rounds)
    if sets_scc:
        targets.append(target(d, "scc", type_of("bool"), "s"))
    return _step(function, rule, sources, targets, types, lanes_of)


_NEGATIONS = ("neg_lo", "neg_hi")


def _select(d: Decoder, name: str) -> Field:
    if (text := d.modifiers.pop(name, "DWORD")) not in SELECTS:
        raise Fault(f"there is no {name}:{text}")
    return SELECTS[text]


def _with_output_modifiers(d: Decoder, function: Function, type: Type, rounds: bool) -> Function:
    clamps = d.name[0] == "v" and d.flag("clamp")
    if not (format := type.format):
        if not clamps:
            return function
        if type.bits > 32 or type.dtype.kind == "b" or "_co_" in d.name:
            raise Fault(f"clamp is not simulated for {d.name}")
        limits = np.iinfo(type.dtype)
        return lambda *xs: function(*(x.astype(np.int64) for x in xs)).clip(limits.min, limits.max)
    scale = d.option("mul", (1, 2, 4), 1) / d.option("div", (1, 2), 1)
    flushes = not denormal_mode(d, type) & 2
    if d.mode(0 if type.bits == 32 else 2, 2) and not rounds:
        raise Fault(f"{d.name} is simulated only when rounding to nearest")
    if not (clamps or flushes or scale != 1):
        return function

    def modified(*operands: Array) -> Any:
        result = function(*operands)
        x, *others = result if isinstance(result, tuple) else (result,)
        x = x.astype(type.dtype) * type.dtype.type(scale)
        x = np.where(x > 0, np.minimum(x, 1), 0) if clamps else x
        return format.flush(x.view(type.raw)).view(type.dtype) if flushes else x, *others

    return modified


def _step(
    function: Function,
    rule: Rule | None,
    sources: Sequence[Source],
    targets: Sequence[Target],
    types: Sequence[Type],
    lanes_of: Callable[[AmdBlock, Lanes], Lanes],
) -> Step:
    getters = [each.value for each in sources]
    written = [slot for each in targets for slot in each.slots]
    read = [slot for each in sources for slot in each.slots] + [each.slots[0] for each in targets if each.merges]
    sets_scc, always_runs = len(targets) > len(types), min(written) < VGPRS
    no_poison: Sequence[Poison | None] = [None] * len(written)

    def run(block: AmdBlock, waves: Lanes) -> None:
        lanes, registers = lanes_of(block, waves), block.registers
        if not lanes.bits and not always_runs:
            return
        values, flags = registers.values, registers.flags
        flagged, operands, results, words = 0, [], [], list[Array]()
        for slot in read:  # On this path, loops are much quicker than comprehensions and `zip`.
            flagged |= flags[slot]
        for get in getters:
            operands.append(get(values))
        computed = function(*operands)
        for i, result in enumerate(computed if isinstance(computed, tuple) else (computed,)):
            results.append(types[i].bits_of(result))
        if sets_scc:
            results.append(results[-1] != 0)
        for i, each in enumerate(targets):
            words += each.place(results[i], values, lanes)
        poisons = no_poison
        if flagged & lanes.flags and (origin := registers.poisoned(read, lanes)):
            poison = {slot: registers.poison_bits(slot) for slot in read}
            spoiled = _spoiled(rule, [s.pick(values) for s in sources], [s.pick(poison) for s in sources], types)
            if sets_scc:  # one defined bit that is set settles it
                spoiled.append((spoiled[-1] != 0) & (results[-2] & ~spoiled[-1] == 0))
            poisons = [
                Poison(bits, origin) for i, t in enumerate(targets) for bits in t.place(spoiled[i], poison, lanes)
            ]
        block.check_overwrite(written, lanes)
        for i, slot in enumerate(written):
            registers.write(slot, words[i], lanes if slot >= VGPRS else waves, poisons[i])

    return run


def _spoiled(rule: Rule | None, values: list[Array], poison: list[Array], types: Sequence[Type]) -> list[Array]:
    """A rule gives the poison of the first results. Any poison in an operand spoils the others whole."""
    ruled = rule(values, poison) if rule else ()
    ruled = ruled if isinstance(ruled, tuple) else (ruled,)
    spoiled = [bits.astype(type.raw) for bits, type in zip(ruled, types, strict=False)]
    for type in types[len(ruled) :]:
        anywhere: Any = reduce(np.logical_or, poison, np.zeros((2, 1), bool))
        spoiled.append(smear(anywhere if type.packed else anywhere.any(axis=0), type.raw))
    return spoiled


# Data-parallel primitives: an instruction's first operand comes from another lane.


_LANE = np.arange(WAVE_SIZE)
_ROW, _COLUMN = _LANE & ~15, _LANE & 15

# Each lane's source, or -1 for none, with the numbers that the control takes.
_CONTROLS: dict[str, tuple[Callable[[int], Array], range | tuple[int, ...]]] = {
    "row_shl": (lambda n: np.where(n + _COLUMN < 16, _LANE + n, -1), range(1, 16)),
    "row_shr": (lambda n: np.where(n <= _COLUMN, _LANE - n, -1), range(1, 16)),
    "row_ror": (lambda n: _ROW + (_COLUMN - n) % 16, range(1, 16)),
    "wave_shl": (lambda n: np.where(_LANE < 63, _LANE + 1, -1), (1,)),
    "wave_shr": (lambda n: _LANE - 1, (1,)),
    "wave_rol": (lambda n: (_LANE + 1) % 64, (1,)),
    "wave_ror": (lambda n: (_LANE - 1) % 64, (1,)),
    "row_mirror": (lambda n: _LANE ^ 15, (0,)),
    "row_half_mirror": (lambda n: _LANE ^ 7, (0,)),
    "row_bcast": (lambda n: (_LANE & ~n) - 1, (15, 31)),
    "row_newbcast": (lambda n: _ROW + n, range(16)),
}


def _sources(d: Decoder) -> Array:
    if match := re.fullmatch(r"\[([0-3]),([0-3]),([0-3]),([0-3])\]", d.modifiers.pop("quad_perm", "")):
        return np.add.outer(_LANE[::4], [int(lane) for lane in match.groups()]).ravel()
    for name, (function, allowed) in _CONTROLS.items():
        if name in d.modifiers:
            return function(d.integer(d.modifiers.pop(name) or "0", allowed))
    raise Fault("a DPP instruction needs a control, such as row_shr:1")


def shuffle(d: Decoder, slot: int) -> Callable[[AmdBlock, Lanes], Lanes]:
    """A function that fetches a register into SHUFFLED, and returns the lanes that execute the instruction."""
    sources = _sources(d)
    rows, banks = d.option("row_mask", range(16), 15), d.option("bank_mask", range(16), 15)
    enabled = (rows >> _LANE // 16 & banks >> _COLUMN // 4 & 1).astype(bool)
    zero_fills = d.flag("bound_ctrl")

    def fetch(block: AmdBlock, waves: Lanes) -> Lanes:
        geometry, active = block.geometry, block.active(waves)
        threads = geometry.warp_of * WAVE_SIZE + sources.take(geometry.lane_of)
        valid = (sources >= 0).take(geometry.lane_of) & active.mask.take(threads)
        block.rearrange([SHUFFLED], [slot], waves, active, lambda bits: [bits.take(threads) * valid])
        return geometry.lanes(active.bits & geometry.bits(enabled.take(geometry.lane_of) & (valid | zero_fills)))

    return fetch
