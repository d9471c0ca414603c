"""Traced programs as JSON. Saved kernels hold them, so what one release writes, every later one must read.

docs/saved-kernels.md defines the encoding, and a test holds the IR to the names there. A new node that tracing makes
needs a line in `KINDS`, and a new field needs a default that means what the IR meant without it. The nodes and fields
that only passes make are never stored, and are free to change.
"""

from __future__ import annotations

import dataclasses
import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tilewright.errors import Location
from tilewright.ir import concurrency as c
from tilewright.ir import expressions as e
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.ir.operators import Op
from tilewright.ir.schedule import Schedule

Json = Any

KINDS: dict[str, type] = {
    "function": s.Function,
    "schedule": Schedule,
    "buffer": e.Buffer,
    "region": s.Region,
    "cache_policy": e.CachePolicy,
    "var": e.Var,
    "const": e.Const,
    "apply": e.Apply,
    "cast": e.Cast,
    "reinterpret": e.Reinterpret,
    "select": e.Select,
    "load": e.Load,
    "let": s.Let,
    "shuffle": s.Shuffle,
    "thread_reduce": s.ThreadReduce,
    "alloc": s.Alloc,
    "attach": s.Attach,
    "store": s.Store,
    "atomic": s.Atomic,
    "if": s.If,
    "for": s.For,
    "while": s.While,
    "break": s.Break,
    "continue": s.Continue,
    "assert": s.Assert,
    "exit": s.Exit,
    "barrier": s.Barrier,
    "print": s.Print,
    "parallel": s.Parallel,
    "schedule_barrier": s.ScheduleBarrier,
    "copy": s.Copy,
    "fill": s.Fill,
    "gemm": s.Gemm,
    "reduce": s.Reduce,
    "scan": s.Scan,
    "launch": s.Launch,
    "async": s.Async,
    "wait": s.Wait,
    "roles": c.Roles,
    "role": c.Role,
    "named_barrier": c.NamedBarrier,
    "mbarrier_init": c.MBarrierInit,
    "mbarrier_expect": c.MBarrierExpect,
    "mbarrier_arrive": c.MBarrierArrive,
    "mbarrier_wait": c.MBarrierWait,
    "bulk_load": c.BulkLoad,
    "set_max_registers": c.SetMaxRegisters,
}


@dataclass(frozen=True)
class Vocabulary:
    """The classes that can be encoded, and the objects of which there is only one, by their stored names."""

    kinds: Mapping[str, type]
    unique: Mapping[str, object]


IR = Vocabulary(KINDS, {"max_workers": s.MAX_WORKERS})


@dataclass(frozen=True)
class Tables:
    """What a document has numbered. Another document can continue the numbers, and so refer to the same objects."""

    nodes: list[object] = field(default_factory=list)
    locations: list[Location] = field(default_factory=list)


class UnknownName(Exception):
    """A document uses a kind, field, operator or dtype that this release does not have."""


def encode(value: object, vocabulary: Vocabulary = IR, after: Tables | None = None) -> tuple[dict[str, Json], Tables]:
    """Apart from its "locations", the document depends on the program alone, and not on what was traced before."""
    after = after or Tables()
    encoder = _Encoder(vocabulary, after)
    root = encoder.value(value)
    variables = [node for node in encoder.encoded if node["kind"] == "var" and node["serial"] >= 0]
    ranks = {serial: rank for rank, serial in enumerate(sorted({node["serial"] for node in variables}))}
    for node in variables:
        node["serial"] = ranks[node["serial"]]
    tables = Tables(list(encoder.nodes), list(encoder.locations))
    locations = [_frames(location) for location in tables.locations[len(after.locations) :]]
    return {"root": root, "nodes": encoder.encoded, "locations": locations}, tables


def decode(
    document: Mapping[str, Json], vocabulary: Vocabulary = IR, after: Tables | None = None
) -> tuple[Any, Tables]:
    after = after or Tables()
    tables = Tables(list(after.nodes), [*after.locations, *map(_location, document["locations"])])
    decoder = _Decoder(vocabulary, tables)
    ranks = sorted({node["serial"] for node in document["nodes"] if node["kind"] == "var"} - {-1})
    serials = {-1: -1} | {rank: e.Var("").serial for rank in ranks}
    for node in document["nodes"]:
        tables.nodes.append(decoder.value(node | {"serial": serials[node["serial"]]} if "serial" in node else node))
    return decoder.value(document["root"]), tables


@cache
def stored_fields(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(entry.name for entry in dataclasses.fields(kind) if entry.init and entry.metadata != e.LOWERED)
    return tuple(vars(kind)["_fields"])


class _Encoder:
    def __init__(self, vocabulary: Vocabulary, after: Tables) -> None:
        self._kinds = {kind: name for name, kind in vocabulary.kinds.items()}
        self._unique = {id(thing): name for name, thing in vocabulary.unique.items()}
        self.nodes = {node: number for number, node in enumerate(after.nodes)}
        self.locations = {location: number for number, location in enumerate(after.locations)}
        self.encoded: list[dict[str, Json]] = []

    def value(self, value: Any) -> Json:
        kind = type(value)
        if value is None or kind in (int, str, bool):
            return value
        if kind in (tuple, list):
            return list(map(self.value, value))
        if id(value) in self._unique:
            return {"unique": self._unique[id(value)]}
        if kind in self._kinds:
            return self._record(value)
        match value:
            case DType():
                return {"dtype": value.name}
            case Op():
                return {"op": value.value}
            case Location():
                return {"location": self.locations.setdefault(value, len(self.locations))}
            case s.Block():
                return {"block": list(map(self.value, value))}
            case float():
                return {"float": struct.pack(">d", value).hex()}
            case bytes():
                return {"bytes": b2a_base64(value, newline=False).decode()}
            case dict():
                return {"pairs": list(map(self.value, value.items()))}
            case str():
                return str.__str__(value)
        if hasattr(value, "__index__"):
            return int(value)
        raise TypeError(f"{kind.__qualname__} has no stored name: give it one in the vocabulary's kinds")

    def _record(self, value: Any) -> Json:
        is_node = isinstance(value, e.Expr | e.Buffer | s.Stmt)
        if not is_node or value not in self.nodes:
            kind: type = type(value)
            record = {"kind": self._kinds[kind]}
            for name in stored_fields(kind):
                record[name] = self.value(getattr(value, name))
            if not is_node:
                return record
            self.nodes[value] = len(self.nodes)
            self.encoded.append(record)
        return {"node": self.nodes[value]}


class _Decoder:
    def __init__(self, vocabulary: Vocabulary, tables: Tables) -> None:
        self._vocabulary, self._tables = vocabulary, tables

    def value(self, value: Json) -> Any:
        if type(value) is list:
            return tuple(map(self.value, value))
        if type(value) is not dict:
            return value
        if "kind" in value:
            return self._record(value)
        ((tag, content),) = value.items()
        match tag:
            case "node":
                return self._tables.nodes[content]
            case "location":
                return self._tables.locations[content]
            case "dtype":
                return _named(BY_NAME, content)
            case "op":
                return _named(_OPERATORS, content)
            case "unique":
                return _named(self._vocabulary.unique, content)
            case "block":
                return s.Block(self.value(content))
            case "float":
                return struct.unpack(">d", bytes.fromhex(content))[0]
            case "bytes":
                return a2b_base64(content)
            case "pairs":
                return dict(self.value(content))
        raise UnknownName(tag)

    def _record(self, record: Mapping[str, Json]) -> Any:
        kind, record = _named(self._vocabulary.kinds, record["kind"]), dict(record)
        if "in_order" in record:  # The first release had only these two modes.
            record["progress"] = "serial" if record.pop("in_order") else "independent"
        for name in record.keys() - {"kind", *stored_fields(kind)}:
            raise UnknownName(f"{record['kind']}.{name}")
        parts = {name: self.value(record[name]) for name in stored_fields(kind) if name in record}
        return kind(*parts.values()) if issubclass(kind, e.Expr) else kind(**parts)  # Interning takes no keywords.


_OPERATORS = {op.value: op for op in Op}


def _named(known: Mapping[str, Any], name: str) -> Any:
    if name not in known:
        raise UnknownName(name)
    return known[name]


def _frames(location: Location | None) -> list[Json]:
    if location is None:
        return []
    return [*_frames(location.caller), [location.file, location.line, location.function, location.start, location.end]]


def _location(frames: list[Json]) -> Location:
    file, line, function, start, end = frames[-1]
    return Location(file, line, function, start, end, _location(frames[:-1]) if frames[:-1] else None)
