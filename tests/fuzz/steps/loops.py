"""Long serial loops, walks over the rows of a fragment, and long rows of any length.

The tensors here have rows of length `L`. A block owns the rows `y` to `y + bm` of its own layer of the last two.
"""

from fuzz.steps.scope import EACH, nest, steps

TENSORS = {
    "Long": ("ml", "dtype"),
    "Line": ("l", "dtype"),
    "Work": ((10, "m", "l"), "wide"),
    "Thin": ((10, "m", "l"), "dtype"),
}
_SHORT_LENGTHS = [1, 5, 31, 32, 40, 64, 67, 128, 150]
_LONG_LENGTHS = [513, 515, 1001, 1026, 1028, 1031, 1100]


def woven(scope, body):
    """The program's further settings, and its steps with some of these among them."""
    settings = {"l": scope.one_of(*_SHORT_LENGTHS)}
    if not scope.chance(0.4):
        return settings, body
    settings["dynamic"] = scope.settings["dynamic"] + "l" * scope.chance(0.4)
    writer = scope.one_of(_long_loop, _walk, _long_rows)
    if writer is _long_rows:
        settings["l"] = scope.one_of(*_LONG_LENGTHS)
    for _ in range(scope.one_of(1, 2)):
        at = scope.random.randint(0, len(body))
        body = (*body[:at], *writer(scope), *body[at:])
    return settings, body


def _small(value):
    return f"T.clamp(T.cast({value}, wide), -9, 9)"


def _header(scope, extent, may_pipeline):
    forms = ["serial({})"] * 3 + ["unroll({})", f"unroll({{}}, unroll_factor={scope.one_of(1, 2, 3, 4, 8)})"]
    forms += ["serial(3, {})", "serial({} - 1, -1, -1)", "serial(0, {}, 2)"]
    forms += [f"Pipelined({{}}, num_stages={scope.one_of(2, 3, 5)})"] * 5 * may_pipeline
    return f"for t in T.{scope.one_of(*forms).format(extent)}:"


def _term(scope, row, column):
    return _small(
        scope.one_of(
            *[f"Long[{row}, {column}]"] * 3,
            f"Long[{row}, {column}] * Line[{column}]",
            f"Long[{row}, {column} + {scope.one_of(1, 8, -4)}]",
            f"Long[{row}, Table[t % 16]]",
            f"Long[{row}, T.cast(T.clamp(T.cast(Line[{column}], wide), -9, 9) > 0, 'int32') + t]",
            f"Line[({column}) // 2] + Line[0]",
        )
    )


def _jump(scope, *tests):
    test = scope.one_of("t > 20", "t % 5 == 3", "Line[t] > 2", *tests)
    return [nest(f"if {test}:", scope.one_of("break", "continue"))] * scope.chance(0.25)


def _long_loop(scope):
    return scope.one_of(_in_an_iteration, _in_an_iteration, _around_tiles, _around_tiles)(scope)


def _in_an_iteration(scope):
    """Each row's own loop. The order of its updates shows in the result."""
    term, own = _term(scope, "y + i", "t"), "Work[bx, y + i, {}]".format
    distance = scope.one_of(0, 0, 1, -1, 3, -9, 70, -70)
    updates = [
        f"total += {term}",
        f"total = {term} - T.clamp(total, -99, 99)",
        nest(f"if {scope.one_of('t % 3 != 0', 't < L - 4', 'Line[t] > 0', 'total > 0')}:", f"total += {term}"),
        f"{own('t')} = {_small(own(f't + {distance}'))} + {term}",
        f"{own(f't + {distance}')} = T.clamp(total, -9, 9)\ntotal += {_small(own('t'))}",
        f"total += {_small('tmp[i, t % bn]')}",
    ]
    body = [*_jump(scope, "total > 30"), *scope.random.sample(updates, scope.one_of(1, 1, 2))]
    loop = nest(_header(scope, scope.one_of("L", "L", "L - i", "L + 3", 37), False), *body)
    return steps(nest("for i in T.Parallel(bm):", "total = T.alloc_var(wide, 1)", loop, "row[i] = total"))


def _around_tiles(scope):
    stride = scope.one_of(1, "bn")
    term, own = _term(scope, "y + i", f"t * {stride} + j"), "Work[bx, y + i, {} * bn + j]".format
    other = f"(t + {scope.one_of(0, 1, -1, -3)})"
    work = scope.one_of(
        [nest(EACH, f"acc[i, j] += {term}")],
        [nest("for i in T.Parallel(bm):", f"row[i] = {_term(scope, 'y + i', 't')} - T.clamp(row[i], -99, 99)")],
        ["T.copy(Long[y, t * bn], tmp)", nest(EACH, f"acc[i, j] += {_small('tmp[i, j]')}")],
        [nest(EACH, f"tmp[i, j] = {term}"), "T.reduce_sum(tmp, row, dim=1, clear=False)"],
        [nest(EACH, f"{own('t')} = {_small(own(other))} + {term}")],
        ["T.copy(Long[y, t * bn], p)", f"T.gemm(p, w, acc, clear_accum={scope.chance(0.3)})"],
    )
    extent = scope.one_of("T.ceildiv(L, bn)", "T.ceildiv(L, bn)", "T.min(L, 37)", 19)
    return steps(nest(_header(scope, extent, True), *_jump(scope), *work))


def _walk(scope):
    """By rows or by columns. Some steps depend on an earlier one, and some have temporaries."""
    by_rows = scope.chance(0.6)
    (step, count, own), (lane, width, other) = [("i", "bm", "row"), ("j", "bn", "column")][:: 1 if by_rows else -1]
    tile, across = scope.one_of("tmp", "tmp", "acc"), f"for {lane} in T.Parallel({width}):"
    before = f"{tile}[{'i, j'.replace(step, f'T.max({step} - 1, 0)')}]"
    line = f"{tile}[i, :]" if by_rows else f"{tile}[:, j]"
    updates = [
        f"{tile}[i, j] += {_small(f'{own}[{step}]')}",
        f"{tile}[i, j] = {_small(f'{tile}[i, j]')} + {_small('A[y + i, j]')}",
        f"{tile}[i, j] += {_small(before)}",
        f"{other}[{lane}] = {_small(f'{tile}[i, j]')} - {_small(f'{other}[{lane}]')}",
        f"D[y + i, x + j] += {_small(f'{tile}[i, j]')}",
        nest("if j <= i:", f"{tile}[i, j] = {_small('flip[j, i]')}"),
    ]
    whole = [
        f"shift = {_small(f'{own}[{step}]')}\n{across}\n    {tile}[i, j] -= shift",
        f"{own}[{step}] = {_small(f'{own}[{step}]')} + {step}",
        f"T.copy({line}, {other})\nT.reduce_max({other}, one)\n{own}[{step}] = {_small('one[0]')}",
        nest(f"if {own}[{step}] > 0:", f"{own}[{step}] = -1", nest(across, scope.one_of(*updates))),
        nest(f"for {lane} in T.Parallel(T.min({step}, {width})):", scope.one_of(*updates)),
        nest(f"if {step} % 3 == 1:", scope.one_of("continue", "continue", "break")),
        *(nest(across, update) for update in updates),
    ]
    bounds = scope.one_of(count, count, count, f"1, {count}", f"{count} - 1, -1, -1", f"T.min({count}, M - y)")
    serial = f"for {step} in T.serial({bounds}):"
    if scope.chance(0.2):
        return steps(nest(across, nest(serial, *scope.random.sample(updates, scope.one_of(1, 2)))))
    return steps(nest(serial, *scope.random.sample(whole, scope.one_of(1, 2, 2, 3))))


def _long_rows(scope):
    """A few of the block's rows, in pieces that may pass through a tile, in the same or another row of the result."""
    rows, columns = min(scope.one_of(1, 1, 2, 3), scope.settings["bm"]), scope.one_of(512, 1024, 1024, 1021)
    place = scope.one_of("fragment", "fragment", "shared")
    piece, peak = (f"{name}{scope.random.randrange(10**6)}" for name in ("piece", "peak"))
    each, column = f"for i, j in T.Parallel({rows}, {columns}):", f"t * {columns} + j"
    row, result = f"y + {scope.one_of(0, 0, 0, 1, 't', 'bx')}", scope.one_of("Thin", "Thin", "Work")
    source = f"Long[{row} + i, {column} + {scope.one_of(0, 0, 0, 3, -1)}]"
    value = scope.one_of(source, f"{_small(source)} + {_small(f'Line[{column}]')}", f"{_small(source)} + j % 3")
    test = scope.one_of(f"{column} < L", f"5 <= j and {column} < L - 9", "j > i + 3", "j % 3 == 0", f"{source} > 0")

    def guarded(statement, otherwise):
        branch = f"if {test}:\n    {statement}"
        return scope.one_of(statement, statement, branch, f"{branch}\nelse:\n    {otherwise}")

    element, own = f"{piece}[i, j]", f"{result}[bx, y + i, {column}]"
    pieces = (
        f"for t in T.{scope.one_of('serial({})', 'Pipelined({}, num_stages=2)').format(f'T.ceildiv(L, {columns})')}:"
    )
    if scope.chance(0.2):
        return steps(nest("for t in T.serial(1):", nest(f"for i, j in T.Parallel({rows}, L):", f"{own} = {value}")))
    fill = scope.one_of(
        f"T.copy(Long[{row}, t * {columns}], {piece})",
        nest(each, guarded(f"{element} = {value}", f"{element} = 2")),
        nest(each, f"{element} = {_small(element)} + {_small(source)}"),
    )
    uses = [
        f"T.copy({piece}, {result}[bx, y, t * {columns}])",
        nest(each, guarded(f"{own} = {_small(own)} + {_small(element)}", f"{own} = 1")),
        f"T.reduce_max({piece}, {peak}, dim=1)\n{each}\n    {own} = {_small(element)} - {_small(f'{peak}[i]')}",
    ]
    kind = scope.one_of("dtype", "wide")
    tiles = f"{piece} = T.alloc_{place}(({rows}, {columns}), {kind}); T.fill({piece}, 1)"
    tiles += f"; {peak} = T.alloc_fragment({rows}, wide)"
    return steps(nest(f"{tiles}\n{pieces}", fill, *scope.random.sample(uses, scope.one_of(1, 1, 2))))
