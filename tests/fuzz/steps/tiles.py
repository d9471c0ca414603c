"""Copies, fills, reductions and scans."""

from fuzz.steps.scope import EACH, nest, steps


def _bounded(scope):
    return nest(EACH, f"tmp[i, j] = T.clamp({scope.one_of('acc', 'tmp')}[i, j], -9, 9)")


def _vector(scope):
    """A vector, the axis that it reduces, and its index in a loop."""
    return scope.one_of(("row", 1, "i"), ("row", 1, "i"), ("column", 0, "j"))


def reduction(scope):
    (vector, axis, index), kind = _vector(scope), scope.one_of("sum", "sum", "max", "min", "abssum", "absmax")
    prepared = [_bounded(scope)] if "sum" in kind else []
    source = "tmp" if prepared else scope.one_of("acc", "tmp")
    return steps(
        *prepared,
        f"T.reduce({source}, {vector}, {kind!r}, {axis}, {scope.chance(0.5)}, nan_propagate={scope.chance(0.3)})",
        nest(EACH, f"acc[i, j] += T.clamp({vector}[{index}], -999, 999)"),
    )


def reduction_to_one(scope):
    return steps(
        f"T.reduce_{scope.one_of('max', 'min', 'absmax')}({_vector(scope)[0]}, one, clear={scope.chance(0.7)})",
        scope.one_of("count = T.clamp(one[0], 0, 3)", nest(EACH, "acc[i, j] -= T.clamp(one[0], -9, 9)")),
    )


def reducer(scope):
    vector, axis, index = _vector(scope)
    return steps(
        f"totals = T.alloc_reducer({'bm' if axis else 'bn'}, wide, {scope.one_of('sum', 'max')!r})\n"
        f"T.reducer_init(totals)\n{EACH}\n    T.reducer_update(totals[{index}], T.clamp(acc[i, j], -9, 9))\n"
        f"T.finalize_reducer(totals, {vector})"
    )


def scan(scope):
    name, result = scope.one_of("cumsum", "cummax"), scope.one_of("acc", "tmp")
    return steps(_bounded(scope), f"T.{name}(tmp, {result}, dim={scope.one_of(0, 1)}, reverse={scope.chance(0.4)})")


def transposition(scope):
    source, result = scope.one_of("acc", "tmp"), scope.one_of("acc", "tmp")
    back = scope.one_of(f"T.transpose(flip, {result})", nest(EACH, f"{result}[i, j] = flip[j, i]"))
    return steps(f"T.transpose({source}, flip)", back)


def tensor_copy(scope):
    tile = scope.one_of("acc", "tmp")
    return scope.one_of(
        steps(f"T.copy({tile}, D[y, x])"),
        steps(f"T.copy(D[y, x], {tile})"),
        steps(f"T.copy({tile}[0, :], D[y + bm - 1, x : x + bn])"),
        steps("T.copy(D[y : y + bm, x], row)"),
        steps(f"T.copy(Bias[x + {scope.index()}], column)"),
        steps("T.copy(C[y : y + bm, x : x + bn], D[y : y + bm, x : x + bn])"),
        steps(_bounded(scope), "T.copy(tmp, p)", "T.copy(p, Narrow[y, x])", "T.fill(p, 2)"),
        steps(_bounded(scope), "T.atomic_add(D[y, x], tmp)"),
    )


def tile_copy(scope):
    """Slices of one tile may overlap: a copy reads before it writes."""
    source, result = scope.one_of("acc", "tmp"), scope.one_of("acc", "tmp")
    return steps(
        scope.one_of(
            "T.copy({}, {})".format(*scope.two_sums()),
            f"T.copy({source}[0 : (bm + 1) // 2, :], {result}[bm // 2 : bm, :])",
            f"T.copy({source}[:, bn // 4 : bn], {result}[:, 0 : bn - bn // 4])",
            f"T.copy({source}[{scope.index()} % bm, :], column)",
            f"T.copy(row, {result}[:, {scope.index()} % bn])",
            f"T.copy(T.reshape({source}, (bn, bm)), flip)\nT.transpose(flip, {result})",
            f"T.fill({result}[0 : (bm + 1) // 2, bn // 2 : bn], {scope.random.randint(-3, 3)})",
            scope.one_of(f"T.clear({result})", f"T.fill(T.reshape({result}, (bn, bm))[bn // 2, :], 2)"),
        )
    )


def uniform_statement(scope):
    """The same for all threads, so it acts once."""
    source, result = scope.one_of("acc", "tmp"), scope.one_of("acc", "tmp")
    return steps(
        scope.one_of(
            "count += 1",
            f"count = {scope.index()} % 4",
            f"{result}[bm // 2, {scope.index()} % bn] = {source}[bm - 1, 0] + 1",
            f"D[y, x] += T.clamp({source}[0, bn // 2], -9, 9)",
            f"old = {source}[0, 0]\nT.fill({source}, 3)\nT.fill({result}[bm - 1, :], old)",
        )
    )


WRITERS = [
    reduction,
    reduction,
    reduction_to_one,
    reducer,
    scan,
    transposition,
    tensor_copy,
    tile_copy,
    uniform_statement,
]
