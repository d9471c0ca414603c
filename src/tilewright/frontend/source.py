"""Finds a Python function's source, and makes its rewritten twin with the same globals and closure."""

from __future__ import annotations
import __future__

import ast
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from traceback import walk_stack
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from tilewright.caching import cached_property
from tilewright.errors import CompileError, Location
from tilewright.frontend.files import lines_of, remember
from tilewright.frontend.reads import closure_of
from tilewright.frontend.rewriter import FRAME, parameter_names, rewrite_body
from tilewright.ir.dtypes import BY_NAME

Selection = Callable[[ast.FunctionDef], list[ast.stmt]]
"""Chooses the statements of a function to run."""


def whole_body(definition: ast.FunctionDef) -> list[ast.stmt]:
    return definition.body


class Source:
    """A user's function. Make it while the function is being decorated: its enclosing scopes are read then."""

    def __init__(self, function: object) -> None:
        if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
            raise CompileError(f"expected a function defined with `def`, got {function!r}")
        self.function = function
        code = function.__code__
        self.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise CompileError("a kernel cannot be a generator or a coroutine", location=self.location)
        lines_of(code)  # It may be edited before the function is traced.
        self.signature = inspect.signature(function, follow_wrapped=False)
        self._cells = closure_of(function)
        # Names that only postponed annotations mention are not in the closure.
        if postpones_annotations(code):
            self._cells = {name: CellType(value) for name, value in _enclosing_locals(code).items()} | self._cells

    @cached_property
    def tree(self) -> ast.FunctionDef:
        return parse(self.function.__code__, self.location)

    def require_text(self) -> None:
        """A kernel whose source is lost is taken for a factory. When that goes wrong, this raises the true cause."""
        parse(self.function.__code__, self.location)

    def annotation(self, name: str) -> object:
        """A parameter's annotation, evaluated if it is a string."""
        annotation = self.signature.parameters[name].annotation
        for _ in range(2):  # A quoted annotation that is also postponed is a string of a string.
            if type(annotation) is str and (annotation == "bool" or annotation not in BY_NAME):
                annotation = self.evaluate(annotation)
        return annotation

    def evaluate(self, text: str) -> object:
        return eval(text, self.function.__globals__, _CellValues(self._cells))

    def referents(self) -> Iterator[object]:
        """What each name, or member of a module, in the function stands for outside it; or else the name itself."""
        scope = ChainMap(_CellValues(self._cells), self.function.__globals__)

        def resolve(node: ast.Name | ast.Attribute) -> object:
            if isinstance(node, ast.Attribute):
                owner = resolve(node.value) if isinstance(node.value, ast.Name | ast.Attribute) else None
                return vars(owner).get(node.attr, node.attr) if isinstance(owner, ModuleType) else node.attr
            try:
                return scope[node.id]
            except (KeyError, ValueError):  # A closure's cell may not have been filled yet.
                return node.id

        return (resolve(node) for node in ast.walk(self.tree) if isinstance(node, ast.Name | ast.Attribute))

    def rewritten(self, select: Selection) -> Callable[..., Any]:
        """A function that takes a `Frame` and then a value for each parameter, in order."""
        original = self.function.__code__
        code = _compile(original, id(original), self.location, tuple(self._cells), select)
        closure = tuple(self._cells[name] for name in code.co_freevars)
        return FunctionType(code, self.function.__globals__, closure=closure)


def postpones_annotations(code: CodeType) -> bool:
    return bool(code.co_flags & __future__.annotations.compiler_flag)


class _CellValues(dict[str, object]):
    def __init__(self, cells: dict[str, CellType]) -> None:
        self._cells = cells

    def __missing__(self, name: str) -> object:
        return self._cells[name].cell_contents


def _enclosing_locals(code: CodeType) -> dict[str, object]:
    found: dict[str, object] = {}
    for frame, _ in walk_stack(sys._getframe()):
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_function and frame.f_code.co_filename == code.co_filename:
            if code.co_qualname.startswith(frame.f_code.co_qualname + "."):
                found = dict(frame.f_locals) | found
    return {name: value for name, value in found.items() if name.isidentifier()}


def parse(code: CodeType, location: Location | None = None) -> ast.FunctionDef:
    if (lines := lines_of(code)) is None:
        problem = f"{code.co_filename} has changed since it was imported, so the source of `{code.co_name}` is lost"
        remedy = "Import it again. A module that runs `import tilewright.language` has its source kept from then on."
        raise CompileError(problem, remedy, location)
    try:
        module = _first_statement(lines, code.co_firstlineno - 1)
        definition = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
        if definition.name != code.co_name:
            raise OSError("another function is there")
    except (OSError, IndexError, SyntaxError, StopIteration) as error:
        raise CompileError(
            f"the source of `{code.co_name}` cannot be read, and Tilewright traces a kernel from its source",
            "Define it in a file or a notebook cell, not at the plain Python prompt, in `python -c` or through `exec`.",
            location,
        ) from error
    return definition


def _first_statement(lines: list[str], start: int) -> ast.Module:
    """It ends at the first line that is indented no further, and before which it is complete.

    `inspect.getblock` would do, but its tokenizer takes a sixth of the time in which a cached kernel is made ready.
    """
    depth = len(lines[start]) - len(lines[start].lstrip())
    # Dedenting would move the columns, and change multi-line strings.
    opening = "\n" * (start - 1) + "if True:\n" if depth else "\n" * start
    for end in range(start + 1, len(lines)):
        text = lines[end].lstrip()
        if text and not text.startswith("#") and len(lines[end]) - len(text) <= depth:
            with suppress(SyntaxError):
                return ast.parse(opening + "".join(lines[start:end]))
    return ast.parse(opening + "".join(lines[start:]))


@lru_cache(maxsize=256)
def _compile(
    code: CodeType, identity: int, location: Location, free_names: tuple[str, ...], select: Selection
) -> CodeType:
    """`identity` is in the key because code leaves out the body's annotations, and so may equal an edit of itself."""
    definition = parse(code, location)
    _mangle_private_names(definition, code.co_qualname)
    parameters = parameter_names(definition.args)
    inner = f"def {definition.name}({', '.join(parameters)}): pass"
    # The function's own name must stay a global unless the closure has it.
    inner = inner if definition.name in free_names else f"global {definition.name}\n {inner}"
    module = ast.parse(f"def enclosing({', '.join(free_names)}):\n {inner}")
    twin = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)][1]
    twin.args.args.insert(0, ast.arg(FRAME))
    twin.body = rewrite_body(select(definition), parameters)
    ast.copy_location(twin, definition)
    compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", dont_inherit=True)
    for _ in range(2):
        compiled = next(constant for constant in compiled.co_consts if isinstance(constant, CodeType))
    compiled = _requalified(compiled, compiled.co_qualname, code.co_qualname)
    remember(compiled, lines_of(code))
    return compiled


def _mangle_private_names(definition: ast.FunctionDef, qualified_name: str) -> None:
    """Python reads `self.__x` as `self._Owner__x` inside a class, and the twin is compiled outside it."""
    path = qualified_name.split(".")
    owners = [name for name, following in pairwise(path) if "<locals>" not in (name, following)]
    for node in ast.walk(definition) if owners else ():
        if isinstance(node, ast.Attribute) and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{owners[-1].lstrip('_')}{node.attr}"


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    constants = tuple(_requalified(item, old, new) if isinstance(item, CodeType) else item for item in code.co_consts)
    return code.replace(co_qualname=new + code.co_qualname.removeprefix(old), co_consts=constants)
