"""Programs around a pipelined GEMM in sizes that suit Hopper, which reach its schedules far more often than chance."""

import random

from fuzz.steps import control, elements, gemms, tiles
from fuzz.steps.scope import EACH, Scope, nest, steps

_SWITCHES = ("warp_specialization", "persistent", "tma_stores")


def centred(scope, body):
    """The program's further settings, and its steps."""
    if not scope.chance(0.25):
        return {}, body
    threads, bn, bk = scope.one_of(128, 128, 256), scope.one_of(32, 32, 64), scope.one_of(16, 32, 32)
    bm = scope.one_of(64, threads // 2)
    settings = {"threads": threads, "bm": bm, "bn": bn, "bk": bk, "dtype": scope.one_of("float16", "bfloat16")}
    if (pick := random.Random(f"bytes {scope.settings['seed']}")).random() < 0.25:
        settings |= {"dtype": pick.choice(["int8", "float8_e4m3fn"]), "bn": pick.choice([32, 64, 64]), "bk": 32}
    for size, most in (("m", 2), ("n", 3), ("k", 5)):
        settings[size] = scope.random.randint(1, most) * settings["b" + size] - scope.one_of(0, 0, 8)
    settings["schedule"] = scope.settings["schedule"] | {name: False for name in _SWITCHES if scope.chance(0.1)}
    scope = Scope(scope.random, scope.settings | settings)
    loops = (step for _ in range(scope.one_of(1, 1, 1, 2)) for step in _repeated(scope))
    return settings, (*_others(scope), *loops, *_others(scope), *_results(scope))


def _others(scope):
    return control.block(scope, [*tiles.WRITERS, *elements.WRITERS], 1) if scope.chance(0.2) else ()


def _repeated(scope):
    if scope.chance(0.7):
        return _loop(scope)
    header = scope.one_of("for s0 in T.serial(2):", "for s0 in T.serial(T.min(Table[by], 2)):", "if bx != 1:")
    inner = scope.inside("s0") if "s0" in header else scope
    return steps(nest(header, *_loop(inner), *_results(inner), *["T.clear(acc)"] * scope.chance(0.5)))


def _loop(scope):
    counter = f"s{len(scope.counters)}"
    trips = scope.one_of(*["T.ceildiv(K, bk)"] * 5, "bx + 1", "2 * by", "4 - bx", "T.min(Table[bx], 4)")
    header = f"for {counter} in T.Pipelined({trips}, num_stages={scope.one_of(1, 2, 2, 3, 4)}):"
    if scope.chance(0.45):
        work = gemms.product(scope.inside(counter))
        return steps(nest(header, *work, *(gemms.product(scope.inside(counter)) if scope.chance(0.1) else ())))
    return _attention(scope, header, counter)


def _attention(scope, header, counter):
    """Two GEMMs with work between, on queries that are loaded once."""
    queries, values = f"queries{scope.random.getrandbits(16)}", scope.one_of("w", "w", "w", "b")
    mask = _mask(scope, counter)
    first = scope.one_of(
        [nest(EACH, f"tmp[i, j] = 0 if {mask} else -9"), f"T.gemm({queries}, b, tmp)"],
        [f"T.gemm({queries}, b, tmp, clear_accum=True)", nest(EACH, f"tmp[i, j] = tmp[i, j] if {mask} else -9")],
        [f"T.gemm({queries}, b, tmp, clear_accum=True)", nest(f"if {counter} > by:", nest(EACH, "tmp[i, j] -= j"))],
    )
    between = [
        "T.reduce_max(tmp, row, dim=1, clear=False)",
        nest(EACH, "tmp[i, j] = T.clamp(tmp[i, j] - row[i], -99, 99)"),
        nest(EACH, "acc[i, j] = T.clamp(acc[i, j] + row[i], -999, 999)"),
    ]
    scope.random.shuffle(between)
    is_shared = values == "b" and scope.settings["bn"] == scope.settings["bk"]
    last = ["T.gemm(p, b, acc)"] if is_shared else [f"T.copy(W[{counter} * 8, x], w)", "T.gemm(p, w, acc)"]
    body = (
        f"T.copy(B[{counter} * bk, x], b)",
        *first,
        *between,
        nest(EACH, "p[i, j] = T.clamp(tmp[i, j], -4, 4)"),
        *last,
    )
    opening = f"{queries} = T.alloc_shared((bm, bk), dtype); T.copy(A[y, 0], {queries})"
    return steps(nest("\n".join([opening, *nest(header, *body).lines()])))


def _mask(scope, counter):
    key = f"{counter} * bn + j"
    bounds = f"{key} <= y + i", f"{key} < N + 5", f"{key} > y + i - 40", f"y - {key} >= T.min(i, K)"
    return " and ".join(scope.random.sample(bounds, scope.one_of(1, 1, 2)))


def _results(scope):
    staged = f"out{scope.random.getrandbits(16)}"
    return scope.one_of(
        (),
        steps(nest(EACH, "Narrow[y + i, x + j] = T.clamp(acc[i, j], -9, 9)")),
        steps(f"{staged} = T.alloc_shared((bm, bn), wide); T.copy(acc, {staged}); T.copy({staged}, D[y, x])"),
    )
