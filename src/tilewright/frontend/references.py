"""What a function's code can look up, as access paths: `cfg.sizes["m"]` is the name `cfg`, an attribute and an item.

A path ends at the first thing that is done to the value other than a look-up with a constant key. Whatever the paths do
not show therefore happens to the value at the end of one, and an instruction that is not known here only shortens them.
"""

from __future__ import annotations

import ast
import dis
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

from tilewright.errors import CompileError
from tilewright.frontend.source import parse, postpones_annotations

_UNSEEN = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")


class Step(NamedTuple):
    """A look-up. "get" is an item through that method. "store" ends a path whose value is replaced, and not used."""

    kind: Literal["attribute", "item", "get", "length", "store"]
    key: Any = None


Path = tuple[Step, ...]
Paths = dict[str, dict[Path, None]]
"""By the name that they start with, in the order of the code."""


@dataclass
class References:
    """The access paths in a function, and in the functions that are nested in it."""

    globals: Paths = field(default_factory=lambda: defaultdict(dict))
    locals: Paths = field(default_factory=lambda: defaultdict(dict))
    """Parameters and the closure's names are among them."""
    attributes: Paths = field(default_factory=lambda: defaultdict(dict))
    """What follows each attribute that is looked up in anything at all."""
    imports: list[tuple[str, int]] = field(default_factory=list)
    """Each module's name, and the level of a relative import."""
    strings: set[str] = field(default_factory=set)
    nonlocals: set[str] = field(default_factory=set)
    """The names that a nested function assigns."""

    def only(self, names: Collection[str]) -> References:
        """The references that start from some names."""
        return replace(
            self,
            globals={name: self.globals[name] for name in names if name in self.globals},
            locals={name: self.locals[name] for name in names if name in self.locals},
        )

    def mentions(self, names: set[str]) -> bool:
        return any(name in self.globals or name in self.attributes for name in names)


@lru_cache(maxsize=1024)
def _references(code: CodeType, identity: int, has_declarations: bool) -> References:
    found = References()
    _scan(code, found, is_nested=False)
    if has_declarations or postpones_annotations(code) or any("Tensor" in text for text in found.strings):
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        for annotation in _annotations(code):
            _scan(compile(ast.Expression(annotation), "<annotation>", "eval"), found, is_nested=True, own=own)
    return found


def references(code: CodeType, *, has_declarations: bool = False) -> References:
    """Python leaves the declarations of an eager function out of its code, so two that differ in them may be equal."""
    return _references(code, id(code), has_declarations)


def _annotations(code: CodeType) -> Iterator[ast.expr]:
    """The references of the annotations in the body. A function with no source has none that a trace could evaluate."""
    with suppress(CompileError):
        for node in (node for stmt in parse(code).body for node in ast.walk(stmt)):
            match node:
                case (
                    ast.AnnAssign(annotation=ast.Constant(value=str(text)))
                    | ast.arg(annotation=ast.Constant(value=str(text)))
                ):
                    with suppress(SyntaxError):
                        yield ast.parse(text, mode="eval").body
                case ast.AnnAssign(annotation=ast.expr() as annotation) | ast.arg(annotation=ast.expr() as annotation):
                    yield annotation


def _scan(code: CodeType, found: References, *, is_nested: bool, own: set[str] | None = None) -> None:
    """An annotation is compiled apart from its function, whose `own` names it takes for globals."""
    listing = list(_instructions(code))
    for position, (operation, argument) in enumerate(listing):
        match operation:
            case "LOAD_GLOBAL" if argument == "getattr" and _takes_a_constant_name(listing, position):
                pass
            case "LOAD_GLOBAL" | "LOAD_NAME" | "LOAD_FROM_DICT_OR_GLOBALS":
                is_own = argument in (own or ())
                (found.locals if is_own else found.globals)[argument][_path(listing, position)] = None
            case "LOAD_LOCAL":
                found.locals[argument][_path(listing, position)] = None
            case "LOAD_ATTR" | "LOAD_SUPER_ATTR" | "IMPORT_FROM":
                found.attributes[argument][_path(listing, position)] = None
            case "STORE_GLOBAL" | "DELETE_GLOBAL" | "STORE_ATTR" | "DELETE_ATTR":
                (found.globals if operation.endswith("GLOBAL") else found.attributes)[argument][Step("store"),] = None
            case "IMPORT_NAME":
                found.imports.append((argument, listing[position - 2][1]))
            case "STORE_DEREF" if is_nested and argument in code.co_freevars:
                found.nonlocals.add(argument)
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, CodeType):
            _scan(constant, found, is_nested=True, own=own)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, str):
            found.strings.add(constant)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """With one name for the forms that an instruction takes in different versions of Python."""
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation.startswith("STORE_FAST_LOAD_FAST"):
            yield from (("STORE_FAST", argument[0]), ("LOAD_LOCAL", argument[1]))
        elif operation.startswith("LOAD_FAST") or operation.endswith(("LOAD_DEREF", "CLASSDEREF", "OR_DEREF")):
            yield from (("LOAD_LOCAL", name) for name in (argument if isinstance(argument, tuple) else (argument,)))
        elif operation == "BINARY_OP" and instruction.argrepr == "[]":
            yield "BINARY_SUBSCR", None
        elif operation not in _UNSEEN:
            yield {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST"}.get(operation, operation), argument


def _takes_a_constant_name(listing: list[tuple[str, Any]], getter: int) -> bool:
    """Whether a call of `getattr` is for an attribute that the code's strings name."""
    following = [operation for operation, _ in listing[getter + 2 : getter + 10] if operation != "LOAD_ATTR"]
    return following[:2] == ["LOAD_CONST", "CALL"] or following[:3] == ["LOAD_CONST", "LOAD_CONST", "CALL"]


def _path(listing: list[tuple[str, Any]], start: int) -> Path:
    """The look-ups that are made in the value of one instruction."""
    steps: list[Step] = []
    position = start + 1
    while True:
        match listing[position : position + 4]:
            case [("LOAD_ATTR", "get"), ("LOAD_CONST", key), ("CALL", 1), *_] | [
                ("LOAD_ATTR", "get"),
                ("LOAD_CONST", key),
                ("LOAD_CONST", _),
                ("CALL", 2),
            ]:
                return (*steps, Step("get", key))
            case [("LOAD_ATTR", name), *_]:
                steps.append(Step("attribute", name))
                position += 1
            case [("LOAD_CONST", key), ("BINARY_SUBSCR", _), *_] if not isinstance(key, slice):
                steps.append(Step("item", key))
                position += 2
            case [("STORE_ATTR", name), *_]:
                return (*steps, Step("attribute", name), Step("store"))
            case [("CALL", 1), *_] if listing[start - 1] == ("LOAD_GLOBAL", "len"):
                return (*steps, Step("length"))
            case _:
                return tuple(steps)
