"""Compiles a kernel for a C program, and writes its object file and its header."""

from __future__ import annotations

import os
from dataclasses import replace
from itertools import combinations, islice

from tilewright.analysis.dependences import may_be_alike
from tilewright.errors import ArgumentError, CompileError, DeviceError
from tilewright.ir.expressions import Buffer
from tilewright.ir.schedule import Schedule
from tilewright.passes.merge_aliases import is_serial, specialize
from tilewright.runtime.cache.files import as_path, regular_file, staged
from tilewright.runtime.cpu.compiling import lower, variant_code
from tilewright.runtime.target import canonical_target
from tilewright.targets.cpu.isa import InstructionSet, best_instruction_set, portable_instruction_set
from tilewright.targets.host.abi import ObjectCode
from tilewright.targets.host.export.features import checkable
from tilewright.targets.host.export.header import header
from tilewright.targets.host.export.linking import object_file
from tilewright.targets.host.export.names import check_names
from tilewright.targets.host.guards import Aliases
from tilewright.targets.host.signature import Signature

_MOST_IN_PLACE = 8


def export(signature: Signature, schedule: Schedule, target: object, path: str | os.PathLike[str]) -> None:
    stem, isa = as_path(path), _instruction_set(signature, canonical_target(target or "cpu") or "cpu")
    name = os.path.basename(os.fsdecode(path))  # A `Path` would take "out/" for "out".
    check_names(name, signature.function)

    def variant(*, overlapping: bool, aliases: Aliases = ()) -> ObjectCode:
        return variant_code(lower(signature, isa, schedule, overlapping=overlapping, aliases=aliases), isa)

    in_place = {aliases: variant(overlapping=True, aliases=aliases) for aliases in _in_place_calls(signature)}
    binary = object_file(name, signature, variant(overlapping=False), variant(overlapping=True), in_place)
    text = header(name, signature, isa.machine)
    try:
        object_path, header_path = (regular_file(f"{stem}.{suffix}") for suffix in "oh")
        stem.parent.mkdir(parents=True, exist_ok=True)
        with staged(object_path, binary, durable=True), staged(header_path, text.encode(), durable=True):
            pass
    except OSError as error:
        raise ArgumentError(f"cannot export to {stem}.o and {stem}.h: {error.strerror}") from error


def _instruction_set(signature: Signature, target: str) -> InstructionSet:
    kind, _, name = target.partition(":")
    remedy = 'Export it with a target that is "cpu", "cpu:avx2", "cpu:avx512" or "cpu:neon".'
    if kind != "cpu":
        raise CompileError(f"{signature.function.name} cannot be exported for {target}, which is not a CPU", remedy)
    isa = portable_instruction_set(name) if name else best_instruction_set()
    if "linux" not in isa.machine.triple:
        raise DeviceError(f"an exported kernel needs Linux, and this is {isa.machine.triple}", "Name a CPU target.")
    return replace(isa, machine=checkable(isa.machine))


def _in_place_calls(signature: Signature) -> list[Aliases]:
    """C code cannot compile a variant when it first needs one, so it gets the likeliest of those that run in parallel.

    In each, some tensors that are only read are the same arrays as written ones.
    """
    guards = signature.guards
    sources = [tensor for tensor in guards.measures if tensor in signature.read - signature.written]
    targets = [tensor for tensor in guards.measures if tensor in signature.written]

    def is_parallel(aliases: Aliases) -> bool:
        return not is_serial(specialize(signature.function, overlapping=True, aliases=aliases).body)

    def may_be_one(a: Buffer, b: Buffer) -> bool:
        is_reshaped = a.static_size is not None and a.static_size == b.static_size
        return bool(guards.aliasing_of(((a, b),))) and (may_be_alike(a, b) or is_reshaped)

    if is_parallel(()):  # The conservative variant will do.
        return []
    pairs = [(a, b) for a in sources for b in targets if may_be_one(a, b) and is_parallel(((a, b),))]
    pairs = pairs[:_MOST_IN_PLACE]
    calls = (chosen for size in range(len(pairs)) for chosen in combinations(pairs, size + 1))
    possible = (aliases for aliases in calls if len(dict(aliases)) == len(aliases))
    return list(islice(filter(is_parallel, possible), _MOST_IN_PLACE))
