"""Parallel loops: gathers, conditions, inner loops and atomics."""

from fuzz.steps.scope import EACH, nest, steps


def _position(scope, variable, depth=2):
    """Any integer at all, as only tensors are read there."""
    if not depth or scope.chance(0.35):
        start = scope.one_of("0", "x", "y", "8", "-8", "3", f"{scope.index()} * 8", "Table[i % 16]")
        return f"({start} + {variable})"
    inner, number = _position(scope, variable, depth - 1), scope.one_of(2, 2, 3, 4, 8, 16, -3, "bn", "N")
    return scope.one_of(
        f"({inner} // {number})",
        f"({inner} % {number})",
        f"({inner} * {scope.one_of(2, 3, -1)})",
        f"({number} - {inner})",
        f"T.{scope.one_of('min', 'max', 'ceildiv', 'truncdiv', 'truncmod')}({inner}, {number})",
        f"({inner} + {_position(scope, scope.one_of('i', 'j'), depth - 1)})",
        f"({inner} {scope.one_of('^ 1', '& 7', '>> 1')})",
        f"({variable} % 16 + {variable} // 16 * 24)",
    )


def _gather(scope):
    if scope.chance(0.2):
        return f"Bias[{_position(scope, 'j')}]"
    first, second = scope.one_of("ij", "ij", "ij", "ji", "jj")
    return f"{scope.one_of('A', 'B')}[{_position(scope, first, 1)}, {_position(scope, second)}]"


def _condition(scope):
    bound = scope.one_of(7, 8, 16, "i", "N", "N - x", "count", "Table[i % 16]")
    test = (
        f"{scope.one_of('j', 'j', 'y + i', _position(scope, 'j'))} {scope.one_of('<', '<=', '>', '>=', '==')} {bound}"
    )
    other = scope.one_of("(i + j) % 3 == 0", "y + i < M", "tmp[i, j] > 0", f"{_gather(scope)} > 0", scope.condition())
    return scope.one_of(test, test, other, f"{test} and {other}", f"{test} or {other}")


def _value(scope, *more):
    tiles = "tmp[i, j]", "acc[i, j]", "row[i]", "column[j]", "p[i, j]", "flip[j, i]", "D[y + i, x + j]"
    leaves = [scope.one_of(*tiles, *more, *(_gather(scope) for _ in range(4))) for _ in range(2)]
    first, second = (f"T.clamp(T.cast({leaf}, wide), -9, 9)" for leaf in leaves)
    return scope.one_of(
        f"{first} {scope.one_of('+', '*')} {second}",
        f"T.max({first}, {second})",
        f"({first} if {_condition(scope)} else {second})",
        f"{first} - {scope.index()} % 5",
        f"T.cast({_gather(scope)}, wide)",
    )


def _statement(scope, depth):
    if depth and scope.chance(0.25):
        test = nest(f"if {_condition(scope)}:", _statement(scope, depth - 1))
        return nest("\n".join([*test.lines(), "else:"]), _statement(scope, depth - 1)) if scope.chance(0.3) else test
    if depth and scope.chance(0.2):
        extent = scope.one_of(2, 3, "i % 3", "j % 3", "T.min(Table[j % 16], 3)")
        jump = [nest(f"if {_condition(scope)}:", scope.one_of("break", "continue"))] * scope.chance(0.3)
        return nest(f"for t{depth} in T.serial({extent}):", *jump, _statement(scope.inside(f"t{depth}"), depth - 1))
    place = scope.one_of("acc[i, j]", "acc[i, j]", "tmp[i, j]", "D[y + i, x + j]")
    return steps(f"{place} {scope.one_of('=', '+=', '+=')} {_value(scope)}")[0]


def each_element(scope):
    body = [_statement(scope, 2) for _ in range(scope.one_of(1, 1, 2))]
    loops = [nest(EACH, *body)] * 4 + [nest("for j, i in T.Parallel(bn, bm):", *body)]
    loops.append(nest("for i in T.Parallel(bm):", nest(f"for j in T.{scope.one_of('serial', 'Parallel')}(bn):", *body)))
    loops.append(nest("for i, j in T.Parallel(T.min(bm, M - y), bn):", *body))
    if scope.settings["bn"] % 4 == 0:
        loops.append(
            nest("for i, q in T.Parallel(bm, bn // 4):", nest("for j in T.vectorized(q * 4, q * 4 + 4):", *body))
        )
    return steps(scope.one_of(*loops))


def neighbours(scope):
    """One loop reads elements that other iterations of the loop before it wrote."""
    (source, result), moved = (
        scope.two_sums(),
        ["{v}", "{n} - 1 - {v}", "({v} + 1) % {n}", "{v} // 2", "T.max({v} - 1, 0)", "0"],
    )
    row, column = scope.one_of(*moved).format(v="i", n="bm"), scope.one_of(*moved).format(v="j", n="bn")
    origin = scope.one_of(f"{source}[{row}, {column}]", f"D[y + {row}, x + {column}]")
    written = "D[y + i, x + j]" if origin.startswith("D") else f"{source}[i, j]"
    return steps(
        nest(EACH, f"{written} = {_value(scope)}"),
        nest(EACH, f"{result}[i, j] += T.clamp({origin}, -9, 9)"),
        *[nest(EACH, f"{written} = {_value(scope)}")] * scope.chance(0.3),
    )


def scatter(scope):
    source, result = scope.two_sums()
    place = scope.one_of(f"{result}[bm - 1 - i, (j + 3) % bn]", "D[y + (i + 1) % bm, x + bn - 1 - j]")
    return steps(nest(EACH, f"{place} = {source}[i, j]"))


def _while_the_row_changes(expression):
    return expression.replace("row[0]", "acc[i, j]")


def accumulation(scope):
    extent = scope.one_of("bn", "i % bn")
    inner = nest(f"for j in T.serial({extent}):", f"total += {_while_the_row_changes(_value(scope))}")
    return steps(nest("for i in T.Parallel(bm):", "total = T.alloc_var(wide, 1)", inner, "row[i] = total"))


def atomics(scope):
    value = f"T.clamp({scope.one_of('acc', 'tmp')}[i, j], -9, 9)"
    update = scope.one_of(
        f"T.atomic_add(Sums[{_position(scope, 'j')}], {value})",
        f"T.atomic_add(Sums[x + j], {value})",
        f"T.atomic_{scope.one_of('add', 'max', 'min')}({scope.one_of('row[i]', 'column[j]', 'row[j % bm]')}, {value})",
    )
    if scope.chance(0.3):
        update = nest(f"if {_while_the_row_changes(_condition(scope))}:", update)
    return steps(nest(EACH, update))


WRITERS = [each_element, each_element, each_element, neighbours, scatter, accumulation, atomics]
