"""Arithmetic and conversions in every dtype. U, V and R have dtypes `u`, `v` and `r`, and any values at all.

Only operators with one right answer appear, so no sign of a zero or a NaN may show.
"""

from fuzz.steps.scope import EACH, nest, steps

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *FLOATS, "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]

_INTEGER_FORMS = """{a} + {b}; {a} - {b}; {a} * {b}; {a} // {b}; {a} % {b}; T.truncdiv({a}, {b}); T.truncmod({a}, {b});
T.ceildiv({a}, {b}); {a} & {b}; {a} | {b}; {a} ^ {b}; {a} << {b}; {a} >> {b}; ~{a}; -{a}; T.abs({a}); T.min({a}, {b});
T.max({a}, {b}); T.popcount({a}); T.clz({a})"""
_FLOAT_FORMS = """{a} + {b}; {a} - {b}; {a} * {b}; {a} * {b} + {a}; {a} / T.abs({b}); -{a}; T.abs({a}); T.min({a}, {b});
T.max({a}, {b}); T.sqrt({a}); T.floor({a}); T.ceil({a}); T.trunc({a}); T.round({a}); T.fmod({a}, {b})"""


def _leaf(scope, dtype):
    constants = (
        (0, 1, 2, 3, 7, 8, 100) if dtype in INTEGERS else (0.0, 1.0, -1.0, 0.5, 3.0, 0.1, 1e30, "T.infinity('float32')")
    )
    loads = ["U[y + i, x + j]", "V[y + i, x + j]"] * 3
    return scope.one_of(*loads, "U[y + i, x]", "V[y, x]", "j - i", *(scope.one_of(*constants) for _ in range(3)))


def _expression(scope, dtype, depth):
    if not depth:
        return f"T.{dtype}({_leaf(scope, dtype)})"
    if scope.chance(0.25):
        return f"T.{dtype}({_expression(scope, scope.one_of(*DTYPES[1:]), depth - 1)})"
    a, b = (_expression(scope, dtype, scope.random.randrange(depth)) for _ in range(2))
    if scope.chance(0.15):
        other = scope.one_of(*INTEGERS, *FLOATS)
        test = f" {scope.one_of('<', '<=', '==', '!=')} ".join(_expression(scope, other, depth - 1) for _ in range(2))
        return f"({a} if {test} else {b})"
    form = scope.one_of(*(_INTEGER_FORMS if dtype in INTEGERS else _FLOAT_FORMS).split(";")).strip()
    return f"T.{dtype}({form.format(a=a, b=b)})"


def arithmetic(scope):
    result = scope.settings["r"]
    dtype = scope.one_of(*INTEGERS, *FLOATS, *[result] * 12 * (result != "bool"))
    return steps(nest(EACH, f"R[y + i, x + j] = {_expression(scope, dtype, 3)}"))


def conversion(scope):
    stored = scope.one_of(
        steps("T.copy(odd, R[y, x])"),
        steps(nest(EACH, "R[y + i, x + j] = odd[bm - 1 - i, j]")),
        steps(f"T.transpose(odd, odd_flip)\n{EACH}\n    R[y + i, x + j] = odd_flip[j, i]"),
    )
    return steps(f"T.copy(U[{scope.one_of('y, x', 'y + 1, x + 3')}], odd)", *stored)


def reduction(scope):
    """Those whose order cannot matter."""
    kind = scope.one_of("max", "min", *["sum", "bitand", "bitor", "bitxor"] * (scope.settings["v"] in INTEGERS))
    return steps(
        "T.copy(V[y, x], odd)",
        f"T.reduce(odd, odd_row, {kind!r}, 1, {scope.chance(0.7)}, nan_propagate={scope.chance(0.3)})",
        nest(EACH, "R[y + i, x + j] = odd_row[i]"),
    )


def atomics(scope):
    dtype = scope.settings["r"]
    if dtype == "bool":
        return arithmetic(scope)
    kind = scope.one_of("max", "min", *["add"] * (dtype in INTEGERS))
    return steps(nest(EACH, f"T.atomic_{kind}(R[y + i // 2, x + j // {scope.one_of(1, 3)}], U[y + i, x + j])"))


WRITERS = [arithmetic, arithmetic, arithmetic, conversion, reduction, atomics]
