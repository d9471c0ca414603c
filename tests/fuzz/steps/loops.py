"""Long serial loops, walks over the rows of a fragment, and long rows of any length.

The tensors here have rows of length `L`. A block owns the rows `y` to `y + bm` of its own layer of `Work`.
"""

from fuzz.steps.scope import EACH, nest, steps

TENSORS = {
    "Long": ("ml", "dtype"),
    "Line": ("l", "dtype"),
    "Work": ((10, "m", "l"), "wide"),
}
_SHORT_LENGTHS = [1, 5, 31, 32, 40, 64, 67, 128, 150]


def woven(scope, body):
    """The program's further settings, and its steps with some of these among them."""
    settings = {"l": scope.one_of(*_SHORT_LENGTHS)}
    if not scope.chance(0.4):
        return settings, body
    settings["dynamic"] = scope.settings["dynamic"] + "l" * scope.chance(0.4)
    writers = scope.one_of([_long_loop], [_walk])
    for _ in range(scope.one_of(1, 2)):
        at = scope.random.randint(0, len(body))
        body = (*body[:at], *scope.one_of(*writers)(scope), *body[at:])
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
