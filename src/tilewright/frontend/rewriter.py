"""Rewrites a function's syntax so that its statements go through a `control.Frame`.

    if x > 0:                        _1 = frame.branch(frame.read("x", x) > 0)
        y = x               →        if _1.then(): y = frame.assign("y", frame.read("x", x))
                                     if _1.otherwise(): pass
                                     _1.end()

Every new node keeps the position of the one that it replaces, so Python's own frames say where the user is.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

FRAME = "<frame>"  # Like the temporaries, it is no identifier, so that no name of the user's can be it.
_EXTENDED_BUILTINS = ("max", "min", "int", "float", "bool")
_SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Delete)

Node = TypeVar("Node", bound=ast.AST)


def parameter_names(arguments: ast.arguments) -> list[str]:
    named = (*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg)
    return [argument.arg for argument in named if argument]


def stored_names(*nodes: ast.AST) -> set[str]:
    names = (inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def rewrite_body(body: list[ast.stmt], parameters: list[str]) -> list[ast.stmt]:
    """The statements of a function, rewritten in place, after ones that bind its parameters."""
    defined = (
        node.name for stmt in body for node in ast.walk(stmt) if isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    local_names = {*parameters, *stored_names(*body), *defined}
    rewriter = _Rewriter(set(parameters), local_names)
    entry: list[ast.stmt] = [
        ast.Expr(_frame("enter", _lambda(ast.Tuple([*map(_load, sorted(local_names))], ast.Load()))))
    ]
    entry += (_assign(name, _frame("bind", name, _load(name))) for name in parameters)
    return [*(_placed(stmt, body[0]) for stmt in entry), *rewriter.block(body)]


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _method(owner: str, name: str, *args: ast.expr | str | None) -> ast.Call:
    arguments = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_load(owner), name, ast.Load()), arguments, [])


def _frame(name: str, *args: ast.expr | str | None) -> ast.Call:
    return _method(FRAME, name, *args)


def _lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)


def _thunk(body: ast.expr) -> ast.expr:
    """A function that evaluates `body` once. A lambda, unlike a generator, would hide what `:=` binds."""
    if not any(isinstance(node, ast.NamedExpr) for node in ast.walk(body)):
        return _lambda(body)
    once = ast.comprehension(ast.Name("<once>", ast.Store()), ast.Tuple([ast.Constant(None)], ast.Load()), [], 0)
    return ast.Attribute(ast.GeneratorExp(body, [once]), "__next__", ast.Load())


def _announcement(*statements: ast.stmt) -> ast.stmt:
    names: dict[str, None] = {}
    for node in (node for stmt in statements for node in ast.walk(stmt)):
        if isinstance(node, ast.Name | ast.Global | ast.Nonlocal):
            names.update(dict.fromkeys([node.id] if isinstance(node, ast.Name) else node.names))
    return ast.Expr(_frame("before_statement", *names))


def _placed(new: Node, old: ast.AST) -> Node:
    """Give the parts of `new` that have no position that of `old`."""
    if not hasattr(new, "lineno"):
        if "lineno" in new._attributes:
            ast.copy_location(new, old)
        for child in ast.iter_child_nodes(new):
            _placed(child, old)
    return new


class _Rewriter(ast.NodeTransformer):
    def __init__(self, parameters: set[str], local_names: set[str]) -> None:
        self._parameters = parameters
        self._locals = local_names
        self._temporaries = (f"<{number}>" for number in itertools.count())

    def visit(self, node: ast.AST) -> Any:
        new = self._statement(node) if isinstance(node, ast.stmt) else super().visit(node)
        # Python credits a method call to its last line, so a compound statement lends only its header.
        header = getattr(node, "test", None) or getattr(node, "iter", None) if isinstance(node, ast.stmt) else None
        place = header or node
        if getattr(place, "end_lineno", None) != getattr(place, "lineno", None):
            line, column = vars(place)["lineno"], vars(place)["col_offset"]
            place = ast.Pass(lineno=line, col_offset=column, end_lineno=line, end_col_offset=column + 200)
        return [_placed(part, place) for part in new] if isinstance(new, list) else _placed(new, place)

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        """The frame is told what a statement names, to watch that in any run-time loop or branch that it opens."""
        before, new = _announcement(node), super().visit(node)
        after = [ast.Expr(_frame("after_statement"))] if isinstance(node, _SIMPLE_STATEMENTS) else []
        return [before, *(new if isinstance(new, list) else [new]), *after]

    def block(self, body: Iterable[ast.stmt]) -> list[ast.stmt]:
        return [new for stmt in body for new in self.visit(stmt)] or [ast.Pass()]

    @contextmanager
    def _shadowing(self, names: Iterable[str]) -> Iterator[None]:
        hidden = self._locals.intersection(names)
        self._locals -= hidden
        yield
        self._locals |= hidden

    def _bind(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        """Statements that give `value` to an assignment target."""
        match target:
            case ast.Name():
                return [_assign(target.id, _frame(method, target.id, value))]
            case ast.Subscript():
                return [ast.Assign([self._place(target)], value)]
            case ast.Tuple() | ast.List():
                slots: list[ast.expr] = []
                bindings: list[ast.stmt] = []
                for item in target.elts:
                    slot = ast.Name(next(self._temporaries), ast.Store())
                    slots.append(ast.Starred(slot, ast.Store()) if isinstance(item, ast.Starred) else slot)
                    bindings += self._bind(
                        item.value if isinstance(item, ast.Starred) else item, _load(slot.id), method
                    )
                return [ast.Assign([ast.Tuple(slots, ast.Store())], value), *bindings]
        return [ast.Expr(_frame("refuse", "a kernel cannot assign to an attribute"))]

    def _place(self, target: ast.Subscript) -> ast.Subscript:
        container = _frame("container", self.visit(target.value))
        return ast.Subscript(container, self.visit(target.slice), ast.Store())

    def _right_side(self, node: ast.expr, target: ast.expr) -> ast.expr:
        if isinstance(node, ast.Tuple) and isinstance(target, ast.Tuple | ast.List):
            return _placed(ast.Tuple([self._right_side(item, target) for item in node.elts], ast.Load()), node)
        value: ast.expr = self.visit(node)
        return _frame("fetched", value) if isinstance(node, ast.Subscript | ast.Attribute) else value

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        value = self._right_side(node.value, node.targets[0])
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Name | ast.Subscript):
            return self._bind(node.targets[0], value)
        held = next(self._temporaries)
        stores = any(isinstance(part, ast.Subscript) for target in node.targets for part in ast.walk(target))
        bindings = [stmt for target in node.targets for stmt in self._bind(target, _load(held))]
        return [_assign(held, _frame("hold", value, ast.Constant(stores))), *bindings]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        if isinstance(node.target, ast.Subscript):
            return [ast.AugAssign(self._place(node.target), node.op, self.visit(node.value))]
        if not isinstance(node.target, ast.Name):
            return self._bind(node.target, node.value)
        held, name = next(self._temporaries), node.target.id
        return [
            _assign(held, _frame("read", name, _load(name))),
            ast.AugAssign(ast.Name(held, ast.Store()), node.op, self.visit(node.value)),
            *self._bind(node.target, _load(held)),
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value:
            return self._bind(node.target, self._right_side(node.value, node.target))
        if isinstance(node.target, ast.Name) and (name := node.target.id) in self._parameters:
            return [_assign(name, _frame("declare", name, self.visit(node.annotation), _load(name)))]
        return [ast.Pass()]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, _frame("assign", node.target.id, self._right_side(node.value, node.target)))

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch, otherwise = next(self._temporaries), _announcement(*node.orelse)
        return [
            _assign(branch, _frame("branch", self.visit(node.test))),
            ast.If(_method(branch, "then"), self.block(node.body), []),
            otherwise,
            ast.If(_method(branch, "otherwise"), self.block(node.orelse), []),
            ast.Expr(_method(branch, "end")),
        ]

    def _loop(self, node: ast.For | ast.While, iterable: ast.expr, target: ast.expr | None) -> ast.stmt:
        if node.orelse:
            return ast.Expr(_frame("refuse", "a kernel's loop cannot have an `else`"))
        item = next(self._temporaries)
        bindings = self._bind(target, _load(item), "bind") if target else []
        return ast.For(ast.Name(item, ast.Store()), iterable, [*bindings, *self.block(node.body)], [])

    def visit_For(self, node: ast.For) -> ast.stmt:
        may_skip = any(isinstance(inner, ast.Break | ast.Continue | ast.Return) for inner in ast.walk(node))
        iterable = self.visit(node.iter)
        if isinstance(iterable, ast.Call) and isinstance(iterable.func, ast.Name):
            iterable.func = _placed(_frame("iterable", iterable.func), iterable.func)
        return self._loop(node, _frame("loop", iterable, ast.Constant(may_skip)), node.target)

    def visit_While(self, node: ast.While) -> ast.stmt:
        return self._loop(node, _frame("while_loop", _thunk(self.visit(node.test))), None)

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.If(_frame("leaves_python_loop", type(node).__name__.lower()), [node], [])

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self.block(node.body)
        for item in reversed(node.items):
            held = next(self._temporaries)
            bindings = self._bind(item.optional_vars, _load(held), "bind") if item.optional_vars else []
            entered = ast.withitem(self.visit(item.context_expr), ast.Name(held, ast.Store()))
            body = [ast.With([entered], [*bindings, *body])]
        return body[0]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_frame("returning", node.value and self.visit(node.value)))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        source = ast.unparse(node.test)
        message = self.visit(node.msg) if node.msg else ast.Constant(None)
        return ast.Expr(_frame("check", self.visit(node.test), source, _thunk(message)))

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        return [node, *(ast.Expr(_frame("inherit", name, _load(name))) for name in node.names)]

    def visit_Global(self, node: ast.Global) -> list[ast.stmt]:
        held = ast.Call(_load("globals"), [], [])
        values = (ast.Call(ast.Attribute(held, "get", ast.Load()), [ast.Constant(name)], []) for name in node.names)
        return [node, *(ast.Expr(_frame("inherit", *pair)) for pair in zip(node.names, values, strict=True))]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _frame("read", node.id, node) if isinstance(node.ctx, ast.Load) and node.id in self._locals else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in _EXTENDED_BUILTINS:
            node.func = _placed(_frame("builtin", node.func), node.func)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _frame("choose", self.visit(node.test), _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        *leading, result = map(self.visit, node.values)
        for value in reversed(leading):
            result = _frame("connect", type(node.op).__name__.lower(), value, _thunk(result))
        assert isinstance(result, ast.expr)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _frame("negate", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links: list[ast.expr] = []
        for op, operand in zip(node.ops, node.comparators, strict=True):
            links += [_lambda(ast.Compare(_load("a"), [op], [_load("b")]), "a", "b"), _thunk(self.visit(operand))]
        return _frame("compare", self.visit(node.left), *links)

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        with self._shadowing(parameter_names(node.args)):
            return self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> ast.AST:
        with self._shadowing(stored_names(*(generator.target for generator in node.generators))):
            return self.generic_visit(node)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.AST:
        return node  # A nested helper is ordinary Python, and a nested macro rewrites itself.

    visit_ClassDef = visit_FunctionDef
