"""Accesses in strides and patterns, runs of a thread's own, and loops that iterations leave at different times."""

from fuzz.steps.scope import EACH, nest, steps

TENSORS = {"Records": (("m", 400), "wide"), "Packed": (("m", 300), "'int8'"), "Turned": ("nm", "wide")}


def woven(scope, body):
    if not scope.chance(0.3):
        return body
    for _ in range(scope.one_of(1, 2)):
        at = scope.random.randint(0, len(body))
        writer = scope.one_of(_pattern, _records, _against_the_grain, _runs, _tree, _parting)
        body = (*body[:at], *writer(scope), *body[at:])
    return body


def _source(scope, var):
    shift = scope.one_of("", "", " + 1", " + 3", " - 2", " + x", " + 290")
    index = scope.one_of(
        f"{var} * {scope.one_of(2, 2, 3, 4, 8, 16, -1)}{shift}",
        f"({var}{shift}) // {scope.one_of(2, 3, 4, 16)}",
        f"({var}{shift}) % {scope.one_of(4, 8, 16, 32)} * {scope.one_of(1, 1, 2, 4)}",
        f"({var}{' + 32 * bx' * (not shift)} ^ {scope.one_of(1, 5, 16)}){shift}",
        f"T.min({var} + 2, {scope.one_of(7, 15, 30)})",
    )
    row = scope.one_of("y", "y + 1", f"y + {var} // {scope.one_of(8, 16, 32)}")
    return f"T.cast({scope.one_of('A', 'Packed', 'Packed', 'A')}[{row}, {index}], wide)"


def _pattern(scope):
    update = f"acc[i, j] += {_source(scope, 'j')} - {_source(scope, 'j')}"
    return steps(nest(EACH, scope.one_of(update, update, nest(f"if j {scope.one_of('< 9', '> i')}:", update))))


def _records(scope):
    """Only the first column of blocks writes."""
    fields = scope.one_of(2, 2, 3, 4, 8)
    order = scope.random.sample(range(fields), fields - scope.chance(0.15))
    place = f"Records[y + i, {fields} * j + {scope.one_of(0, 0, 1, -3, 350)} + {{}}]".format
    values = "T.clamp(acc[i, j], -9, 9)", "j", "1", _source(scope, "j"), place(order[0])
    stores = [f"{place(field)} = {scope.one_of(*values)}" for field in order]
    guarded = scope.one_of(stores, stores, [nest("if j != i:", *stores)])
    return steps(nest("if bx == 0:", nest("for i, j in T.Parallel(bm, T.min(bn, 40)):", *guarded)))


def _against_the_grain(scope):
    """Loads and stores that run down the columns, among others that run along the rows."""
    own, shift = "Turned[x + j, y + i]", scope.one_of("", "", " + 3", " - 2", f" + {scope.index()}")
    values = f"T.cast(At[x + j{shift}, y + i], wide)", f"T.cast(Bt[j, i{shift}], wide)", "flip[j, i]", own
    lines = [f"acc[i, j] += T.clamp({value}, -99, 99)" for value in values]
    lines += f"{own} = T.clamp(acc[i, j], -9, 9)", "flip[j, i] = T.clamp(tmp[i, j], -9, 9)", "tmp[i, j] += 1"
    return steps(nest(EACH, *scope.random.sample(lines, scope.one_of(1, 2, 3, 4))))


def _runs(scope):
    count, lane = scope.one_of(2, 3, 4, 4), scope.one_of("tx", "tx % 32", "tx % 8")
    element = f"T.cast({scope.one_of('A', 'Packed')}[y + tx // 32, {lane} * {count} + nth], wide)"
    return steps(
        nest(f"for nth in T.{scope.one_of('serial', 'vectorized', 'unroll')}({count}):", f"own[nth] = {element}"),
        nest(f"for nth in T.serial({count}):", f"mine += own[{scope.one_of('nth', 'nth // 2', 'tx % 2')}]"),
    )


def _tree(scope):
    def level(width):
        return [nest(f"if tx < {width}:", f"cells[tx] += cells[tx + {width}]"), "T.sync_threads()"]

    widths = [width for width in (64, 32, 16, 8, 5, 2, 1) if 2 * width <= scope.settings["threads"]]
    levels = scope.one_of(
        [step for width in widths for step in level(width)],
        [nest("for level in T.serial(6):", *level(f"({widths[0]} >> level)"))],
    )
    opening = "T.sync_threads()", "cells[tx] = T.clamp(mine, -9, 9)", "T.sync_threads()"
    whole = steps(*opening, *levels, "mine += cells[0]", "T.sync_threads()")
    return steps("\n".join(line for step in whole for line in step.lines()))


def _parting(scope):
    test = scope.one_of("left % 3 == 1", "tmp[i, j] > left", "left > i")
    jump = [nest(f"if {test}:", scope.one_of("break", "continue"))] * scope.chance(0.6)
    work = *jump, f"acc[i, j] += T.cast(A[y + i, {scope.one_of('j + left', 'left', 'j')}], wide)"
    loop = scope.one_of(
        nest("left = T.alloc_var('int32', j % 5)\nwhile left > 0:\n    left -= 1", *work[:-1], "acc[i, j] += left"),
        nest(f"for left in T.serial({scope.one_of('j % 4', '4', 'T.ceildiv(K - j, 16)')}):", *work),
    )
    return steps(nest(EACH, *[nest("if (i + j) % 4 == 0:", "continue")] * scope.chance(0.3), loop))
