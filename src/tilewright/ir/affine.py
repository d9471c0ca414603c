"""Affine forms: an index as a constant plus integer multiples of atoms.

An atom is any index expression that is not a sum or a constant multiple: a variable, a load, a quotient, a minimum.
`2 * (i + n // 4) - i + 3` is `Affine({i: 1, n // 4: 2}, 3)`. A form equals its expression modulo 2⁶⁴;
`facts.Facts` decides when they are equal outright.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.caching import cached_property, kept_on_argument
from tilewright.ir import build
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Const, Expr, Load, Var
from tilewright.ir.operators import Op

_MAX_CHAIN = 32  # A longer sum is built as a tree, so that walks over it can recurse.


@dataclass
class Affine:
    """It is never changed, though not frozen, which would make it twice as slow to build."""

    terms: Mapping[Expr, int]
    constant: int = 0

    @staticmethod
    def of(expr: Expr | int) -> Affine:
        if isinstance(expr, int):
            return Affine({}, expr)
        return _decomposed(expr)

    def __add__(self, other: Affine | int) -> Affine:
        return Affine(self.terms, self.constant + other) if isinstance(other, int) else self._plus(other, 1)

    def __sub__(self, other: Affine | int) -> Affine:
        return Affine(self.terms, self.constant - other) if isinstance(other, int) else self._plus(other, -1)

    def _plus(self, other: Affine, sign: int) -> Affine:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + sign * coefficient
        if 0 in terms.values():
            terms = {atom: factor for atom, factor in terms.items() if factor}
        return Affine(terms, self.constant + sign * other.constant)

    def __mul__(self, factor: int) -> Affine:
        terms = {atom: coefficient * factor for atom, coefficient in self.terms.items()} if factor else {}
        return Affine(terms, self.constant * factor)

    def step(self, var: Var) -> int | None:
        """How much the value grows when `var` grows by one, or None where that is not a constant."""
        if any(atom is not var and var in atom.variables for atom in self.terms):
            return None
        return self.terms.get(var, 0)

    def split(self, divisor: int) -> tuple[Affine, Affine]:
        """Forms q and r with `self == divisor * q + r`, where r has the terms that `divisor` does not divide."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if atom not in whole}
        return Affine(whole, self.constant // divisor), Affine(rest, self.constant % divisor)

    @cached_property
    def expr(self) -> Expr:
        """The canonical expression: outer variables first, so that the parts that a loop leaves alone hoist."""
        atoms = sorted(self.terms, key=atom_order)
        if len(atoms) > _MAX_CHAIN:
            outer = Affine({atom: self.terms[atom] for atom in atoms[: len(atoms) // 2]})
            return build.add(outer.expr, (self - outer).expr)
        total: Expr = build.ZERO
        for atom in atoms:
            factor = self.terms[atom]
            if factor < 0 and total is not build.ZERO:
                total = build.sub(total, build.mul(atom, -factor))
            else:
                total = build.add(total, build.mul(atom, factor))
        return build.sub(total, -self.constant) if self.constant < 0 else build.add(total, self.constant)


@kept_on_argument
def _decomposed(expr: Expr) -> Affine:
    assert expr.dtype is INDEX, f"{expr} is not an index"
    match expr:
        case Const():
            return Affine({}, expr.value)
        case Apply(op=Op.ADD, args=(a, b)):
            return Affine.of(a) + Affine.of(b)
        case Apply(op=Op.SUB, args=(a, b)):
            return Affine.of(a) - Affine.of(b)
        case Apply(op=Op.NEG, args=(a,)):
            return Affine.of(a) * -1
        case Apply(op=Op.MUL, args=(a, Const() as b) | (Const() as b, a)):
            return Affine.of(a) * int(b.value)
    return Affine({expr: 1})


_Order = tuple[int, int, str, tuple["_Order", ...]]


@kept_on_argument
def atom_order(expr: Expr) -> _Order:
    """A sort key that depends on the program alone. An expression sorts after the variables and operands in it."""
    operands = tuple(map(atom_order, expr.operands))
    newest = expr.serial if isinstance(expr, Var) else max([order[0] for order in operands], default=-1)
    label: object
    match expr:
        case Apply(op=label) | Const(value=label):
            pass
        case Var():
            label = (expr.name, expr.limits)
        case Load():
            label = expr.buffer.name
        case _:
            label = expr.dtype
    return newest, expr.depth, str(label), operands
