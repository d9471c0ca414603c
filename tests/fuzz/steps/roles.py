"""Warp specialisation. The other steps become the work of one role, which a second feeds through rings of tiles.

The worker has `threads` threads from `first` on, and the producer the block's other `helpers`.
"""

from fuzz.steps.scope import EACH, nest, steps

WORKER = "if 0 <= tx < threads:"
_PRODUCER = "tx < 0 or tx >= threads"
_OTHERS = "T.get_thread_binding() - (0 if first else threads)"


def specialized(scope, body):
    """The program's further settings, and its steps."""
    if scope.settings["threads"] % 32 or not scope.chance(0.25):
        return {}, body
    helpers, entries = scope.one_of(32, 64, 96, 128, 128), []
    for step in body:
        if scope.chance(0.4):
            entries.append(_feed(scope, len(entries)))
        if _is_for_the_block(step):
            entries.append(step)
        elif entries and entries[-1].text == WORKER and scope.chance(0.5):
            entries[-1] = nest(WORKER, *entries[-1].body, step)
        else:
            entries.append(nest(WORKER, step))
    return {"first": scope.one_of(0, helpers), "helpers": helpers}, (*entries, _feed(scope, len(entries)))


def _is_for_the_block(step):
    return any("sync_grid" in line for line in step.lines())


def _feed(scope, number):
    """One step, so that shrinking leaves both sides of its protocol."""
    ring, full, free = (f"{name}{number}" for name in ("slots", "full", "free"))
    stages, trips = scope.one_of(1, 2, 3), scope.one_of("T.ceildiv(K, bk)", "bx + 3", 1, 5)
    has_one_tile = scope.settings["grid"] != "persistent"  # An mbarrier's phases would go on into the next tile.
    protocol = scope.one_of(*["mbarriers"] * 4 * has_one_tile, "numbers", "implied")
    who, producers = scope.one_of(
        *[(_PRODUCER, "helpers")] * 3, (f"{_OTHERS} == 0", "1"), (f"0 <= {_OTHERS} < 32", "32")
    )
    slot, tile = f"f % {stages}", f"{ring}[f % {stages}, :, :]"
    lags = protocol == "mbarriers" and stages > 1 and scope.chance(0.4)
    use = _use(scope, tile, lags)
    if protocol == "mbarriers":
        load, arrivals = _load(scope, tile, f"{full}[{slot}]", producers)
        releaser, releases = scope.one_of(
            *[("True", "threads")] * 2, ("tx == 0", "1"), ("tx % 32 == 5", "threads // 32")
        )
        setup = [
            f"{full} = T.alloc_barrier([{arrivals}] * {stages})",
            f"{free} = T.alloc_barrier([{releases}] * {stages})",
        ]
        produce = [f"T.barrier_wait({free}[{slot}], (f // {stages} + 1) % 2)", *load]
        release = nest(
            f"if {releaser} and f >= {int(lags)}:", f"T.barrier_arrive({free}[(f - {int(lags)}) % {stages}])"
        )
        consume = [f"T.barrier_wait({full}[{slot}], f // {stages} % 2)", *use, release]
    elif protocol == "numbers":
        who, setup, count = _PRODUCER, [], "threads + helpers"
        filled, emptied = (scope.one_of(1, 100) + 2 * number + side for side in (0, 400))
        produce = [
            f"T.copy(A[y, f * bk], {tile})",
            f"T.named_barrier_arrive({filled}, {count})",
            f"T.sync_threads({emptied}, {count})",
        ]
        consume = [f"T.sync_threads({filled}, {count})", *use, f"T.named_barrier_arrive({emptied}, {count})"]
    else:
        setup, produce, consume = [], [f"T.copy(A[y, f * bk], {tile})"], use
    loop, finish = f"for f in T.serial({trips}):", ["T.wait_wgmma(0)"] * lags
    if protocol == "implied" or (protocol == "mbarriers" and not lags and scope.chance(0.3)):
        work = [nest(loop, nest(f"if {who}:", *produce), nest(WORKER, *consume))]
    else:
        work = [nest(f"if {who}:", nest(loop, *produce)), nest(f"el{WORKER}", nest(loop, *consume), *finish)]
    parts = steps(f"{ring} = T.alloc_shared(({stages}, bm, bk), dtype)", *setup, *work)
    return nest("\n".join(line for part in parts for line in part.lines()))


def _load(scope, tile, full, producers):
    """Steps that fill a slot and arrive, and how many arrivals they make."""
    source, arrive = "A[y, f * bk]", f"T.barrier_arrive({full})"
    if scope.chance(0.2):
        return [f"T.async_copy({source}, {tile})", f"T.cp_async_barrier_noinc({full})"], producers
    load = scope.one_of(
        *[[f"T.tma_copy({source}, {tile}, barrier={full})"]] * 3,
        [f"T.copy({source}, {tile})"],
        [f"T.async_copy({source}, {tile})", "T.ptx_wait_group(0)"],
        [
            nest(
                "for i, j in T.Parallel(bm, bk):",
                f"{tile.replace(':, :', 'i, j')} = A[y + i, f * bk + j] if i != j else 1",
            )
        ],
    )
    if scope.chance(0.3):
        return [*load, nest(f"if {_OTHERS} == 0:", arrive)], "1"
    return [*load, arrive], producers


def _use(scope, tile, lags):
    """With `lags`, it may still be reading its slot until the next iteration's has started."""
    if lags:
        return [f"T.wgmma_gemm({tile}, b, acc)", "T.wait_wgmma(1)"]
    return scope.one_of(
        [f"T.gemm({tile}, b, acc)"],
        [f"T.wgmma_gemm({tile}, b, acc, clear_accum=f == 2)", "T.wait_wgmma(0)"],
        [f"T.wgmma_gemm({tile}, b, tmp, clear_accum=True)", nest(EACH, "acc[i, j] -= tmp[i, j]")],
        [nest(EACH, f"acc[i, j] += T.cast({tile.replace(':, :', 'i, j % bk')}, wide)")],
        [f"mine += T.cast({tile.replace(':, :', 'tx % bm, 0')}, wide)"],
    )
