"""What the CPU's code generator knows by sight: quantised weights, sums by warps, stencils and scattered updates."""

from fuzz.steps.scope import EACH, nest, steps

TENSORS = {
    "Codes": (("m", 256), "'uint8'"),
    "Bytes": (("m", 256), "'int8'"),
    "Wide": (("m", 128), "wide"),
    "Pairs": ((64, 2), "wide"),
    "Bins": ((9, 64), "wide"),
    "Tall": ((80, "n"), "dtype"),
}


def woven(scope, body):
    if not scope.chance(0.35):
        return body
    writers = _unpack, _dots, _warp_sum, _strided_sum, _column_sum, _stencil, _pairs, _scatter, _serial
    for _ in range(scope.one_of(1, 2)):
        at = scope.random.randint(0, len(body))
        body = (*body[:at], *scope.one_of(*writers)(scope), *body[at:])
    return body


def _unpack(scope):
    bits, source = scope.one_of(4, 4, 2, 1), scope.one_of("Codes", "Codes", "Bytes")
    row, start = scope.one_of("0", "y", "y + i"), scope.one_of("", "", "3 + ", "250 + ")
    code = (
        f"({source}[{row}, {start}j // {8 // bits}] >> j % {8 // bits} * {bits}) & {scope.one_of(2**bits - 1, 15, 31)}"
    )
    value = (
        f"(T.int32(code) - {scope.one_of(0, 8)}) * T.cast({scope.one_of('3', 'A[y + i, 0]', 'A[y, j // 16]')}, wide)"
    )
    value = scope.one_of(value, value, "T.cast(Table[code] % 7, wide)")
    return steps(nest(EACH, f"code = {code}", f"acc[i, j] += {value}"))


def _dots(scope):
    def factor():
        source, at = scope.one_of("Codes", "Bytes"), scope.one_of("4 * j", "4 * j", "j", "4", "4 * j + 1")
        change = scope.one_of("", "", " & 15", " >> 4", " ^ 127")
        return f"T.int32({source}[{scope.one_of('0', 'y + i')}, {at} + v]{change})"

    total = f"sum({factor()} * {factor()} for v in range({scope.one_of(4, 4, 6, 8, 40)}))"
    return steps(nest(EACH, f"acc[i, j] += ({total} + j) % 19"))


def _warp_sum(scope):
    if scope.settings["threads"] % 32:
        return _strided_sum(scope)
    way, width = scope.one_of("xor", "down", "up"), scope.one_of(32, 32, 8)
    exchanges = scope.one_of(
        [nest("for level in T.serial(3):", f"mine += T.shfl_{way}(mine, 4 >> level, {width})")],
        # These are one step, since a name that is bound in one role's branch cannot be read in the next.
        [f"other = T.shfl_{way}(mine, 2, {width})\nmine = T.warp_reduce_max(other) - mine\nown[1] = other"],
        [f"mine += T.shfl_sync(mine, {scope.one_of('tx // 32', 'Table[tx % 16]', 5)})"],
    )
    spacing = scope.one_of(8, 32, 32, 48)
    leader = nest(f"if tx % {spacing} == {scope.one_of(0, 0, 7)}:", f"cells[tx // {spacing}] = mine")
    whole = steps("mine = T.clamp(mine, -9, 9)", *exchanges, "T.sync_threads()", leader, "T.sync_threads()")
    return steps(*whole, "mine += cells[tx % 3]", "T.sync_threads()")


def _strided_sum(scope):
    bounds = scope.one_of("tx, 250, 32", "tx, 4 * K, threads", "tx % 32, 128, 32", "3, 70 + tx, 16")
    term = scope.one_of("Wide[y, spot]", "Bytes[y + tx // 32, spot] % 5", "spot % 3")
    skip = [nest("if spot % 5 == 1:", "continue")] * scope.chance(0.2)
    shared = "mine += T.cast(Bytes[y, tx % 32] % 5, wide) * T.cast(Codes[y + tx // 32, tx % 32] & 3, wide)"
    return steps(
        nest(f"for spot in T.serial({bounds}):", *skip, f"mine += T.cast({term}, wide)"), *[shared] * scope.chance(0.5)
    )


def _column_sum(scope):
    target = scope.one_of("column[j]", "column[j]", "tmp[0, j]", "tmp[spot % bm, j]")
    names = [
        f"weight = T.cast({scope.one_of('Bytes[y, spot] % 3', 'T.clamp(column[0], -2, 2)')}, wide)"
    ] * scope.chance(0.4)
    update = f"{target} += T.cast(Tall[spot, x + j], wide){' * weight' * len(names)}"
    trips = scope.one_of(2, 4, 7, "K", "bx - 1")
    return steps(nest(f"for spot in T.serial({trips}):", *names, nest("for j in T.Parallel(bn):", update)))


def _stencil(scope):
    stride, length = scope.one_of((1, 128), (2, 64), (1, 127), (3, 43))
    taps = " - ".join(f"Wide[y + i, {stride} * j + {shift}]" for shift in scope.random.sample(range(-2, 4), 2))
    return steps(nest(f"for i, j in T.Parallel(bm, {length}):", f"T.atomic_add(row[i], ({taps}) * (j % 3))"))


def _pairs(scope):
    return steps(nest(EACH, f"acc[i, j] += Pairs[j + {scope.one_of(0, 'x', 50)}, 0] * Pairs[j, {scope.one_of(1, 2)}]"))


def _scatter(scope):
    place = scope.one_of("Table[i % 16], j", "Table[bx], x + j", "i % 9, 0", "2, Codes[y + i, j] % 70")
    update = f"T.atomic_{('add', 'add', 'max')[scope.settings['seed'] % 3]}(Bins[{place}], T.clamp(acc[i, j], -9, 9))"
    return steps(nest(EACH, scope.one_of(update, update, nest("if j > i:", update))))


def _serial(scope):
    other = scope.one_of("spot", "spot", "T.max(spot - 1, 0)", "spot + 1", "0")
    copy = f"line[spot] = T.clamp(line[{other}], -9, 9) + Wide[y, spot]"
    loop = nest(f"for spot in T.serial({scope.one_of(40, 'T.min(K, 63)')}):", copy)
    whole = steps("line = T.alloc_shared(64, wide); T.fill(line, 1)", loop, nest(EACH, "acc[i, j] += line[j]"))
    return steps("\n".join(line for step in whole for line in step.lines()))
