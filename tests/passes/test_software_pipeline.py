"""Copies run ahead wherever that is legal, for every trip count, and the report says why the others stay."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, whole
from programs import matmul
from scheduled import check, interpreted, outcome, said

import tilewright as tw
import tilewright.language as T
from tilewright.analysis.liveness import Liveness
from tilewright.ir.statements import Async, Prefetch, Wait
from tilewright.ir.traversal import allocated, rewrite_statements, walk
from tilewright.passes.portable import scheduled_form

X = whole((9, 4, 4))
TABLE = np.array([3, 0, 8, 0, 0, 11, 1, -2, 5], np.int32)


def looped(step, *, before=None, after=None, stages=3, trips=None):
    """`step(t, k)` is the loop's body, and `t` has the tensors and tiles."""

    class Names:
        pass

    @T.prim_func
    def kernel(
        X: T.Tensor((9, 4, 4)), Z: T.Tensor((9, 4, 4)), table: T.Tensor(9, "int32"), n: T.int32, Y: T.Tensor((4, 4))
    ):
        with T.Kernel(1, threads=4):
            a = T.alloc_shared((4, 4), "float32")
            b = T.alloc_shared((4, 4), "float32")
            acc = T.alloc_fragment((4, 4), "float32")
            t = Names()
            vars(t).update(X=X, Z=Z, table=table, n=n, a=a, b=b, acc=acc)
            T.clear(acc)
            if before:
                before(t)
            for k in T.Pipelined(n if trips is None else trips, num_stages=stages):
                step(t, k)
            if after:
                after(t)
            T.copy(acc, Y)

    return kernel


def calls(*trips):
    return [(X, whole((9, 4, 4), seed=1), TABLE, n, np.zeros((4, 4), np.float32)) for n in trips or (0, 1, 2, 8)]


def use(t):
    T.gemm(t.a, t.a, t.acc)


def plain(t, k):
    T.copy(t.X[k, :, :], t.a)
    use(t)


def ones(t):
    T.fill(t.a, 1)


def depths(scheduled):
    return {tile.shape[0].value for tile in allocated(scheduled.function.body) if len(tile.shape) == 3}


@pytest.mark.parametrize("stages", range(6))
def test_every_run_time_trip_count(stages):
    scheduled = check(looped(plain, stages=stages), *calls(*range(-1, 8)), native=stages == 3)
    for *_, n, y in scheduled.results:
        assert_same(y, (X @ X)[: max(n, 0)].sum(0))
    assert depths(scheduled) == ({stages} if stages > 1 else set())


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("trips", range(6))
def test_every_static_trip_count_and_no_more_stages_than_trips(trips, stages):
    scheduled = check(looped(plain, stages=stages, trips=trips), *calls(0), native=False)
    assert_same(scheduled.results[0][-1], (X @ X)[:trips].sum(0))
    assert depths(scheduled) == ({min(trips, stages)} if trips > 1 else set())


@pytest.mark.parametrize(("own", "override", "expected"), [(0, 4, {4}), (3, 2, {2}), (3, 0, set()), (3, 1, set())])
def test_the_schedule_overrides_the_stages(own, override, expected):
    schedule = tw.Schedule(num_stages=override)
    assert depths(check(looped(plain, stages=own), *calls(), schedule=schedule, native=False)) == expected


def test_a_ragged_matmul_with_run_time_sizes():
    a, b = whole((40, 70)), whole((70, 33), seed=1)
    scheduled = check(matmul(*T.dynamic("m n k")), (a, b, np.zeros((40, 33), np.float32)))
    assert_same(scheduled.results[0][-1], a @ b)
    assert scheduled.said("pipelined") == "3 stages of a, b, filled 2 ahead"


@pytest.mark.parametrize("change", [lambda wait: [], lambda wait: [replace(wait, pending=wait.pending + 1)]])
def test_the_interpreter_catches_a_missing_or_short_wait(change):
    function = check(looped(plain), *calls(5), native=False).function
    body = rewrite_statements(function.body, lambda stmt: change(stmt) if isinstance(stmt, Wait) else [stmt])
    with pytest.raises(tw.KernelError, match=r"(?s)race on a.*used before its load is awaited"):
        outcome(interpreted(replace(function, body=body)), *calls(5))


@T.macro
def sparse(t, k):
    if t.table[k] > 0:
        plain(t, k)


@T.macro
def either_source(t, k):
    if t.table[k] > 0:
        T.copy(t.X[k, :, :], t.a)
    else:
        T.copy(t.Z[k, :, :], t.a)
    use(t)


@T.macro
def copied_or_cleared(t, k):
    if k % 3 == 1:
        T.copy(t.X[k, :, :], t.a)
    else:
        T.clear(t.a)
    use(t)


@T.macro
def guarded_twice(t, k):
    if t.table[k] > 0:
        T.copy(t.X[k, :, :], t.a)
    t.acc[0, 0] += 1
    if t.table[k] > 0:
        use(t)


@T.macro
def used_under_a_stricter_test(t, k):
    if k % 2 == 0:
        T.copy(t.X[k, :, :], t.a)
    if k % 2 == 0 and k > 1:
        use(t)


def indirect(t, k):
    plain(t, t.table[t.table[k]])


@T.macro
def gathered(t, k):
    for i, j in T.Parallel(4, 4):
        t.a[i, j] = t.X[t.table[k + i], j, i] * 2
    use(t)


@T.macro
def gathered_flat(t, k):
    for i in T.Parallel(16):
        t.a[i // 4, (i % 4) ^ (i // 4)] = t.X[k, i % 4, i // 4]
    use(t)


@T.macro
def row_by_row(t, k):
    for row in range(4):
        T.copy(t.X[t.table[k + row], row, :], t.a[row, :])
    use(t)


def in_halves(t, k):
    T.copy(t.X[k, 0:2, :], t.a[0:2, :])
    T.copy(t.Z[k, 2:4, :], t.a[2:4, :])
    use(t)


def cleared_and_partly_filled(t, k):
    T.clear(t.a)
    T.copy(t.X[k, 0:3, :], t.a[1:4, :])
    use(t)


@T.macro
def modified_in_place(t, k):
    T.copy(t.X[k, :, :], t.a)
    for i, j in T.Parallel(4, 4):
        t.a[i, j] += k
    use(t)


def updating_in_place(t, k):
    plain(t, k)
    T.copy(t.acc, t.X[k, :, :])


def writing_far_ahead(t, k):
    plain(t, k)
    T.copy(t.a, t.X[k + 3, :, :])


def writing_odd_reading_even(t, k):
    plain(t, 2 * k)
    T.copy(t.a, t.X[2 * k + 3, :, :])


@T.macro
def around_a_loop_with_no_copies(t, k):
    T.copy(t.X[k, :, :], t.a)
    for _ in T.Pipelined(t.n, num_stages=2):
        use(t)


@T.macro
def read_by_each_thread(t, k):
    thread = T.get_thread_binding()
    T.copy(t.X[k, :, :], t.a)
    t.Z[k, thread, 0] = t.a[3 - thread, thread]


@pytest.mark.parametrize(
    "step",
    [
        *(sparse, either_source, copied_or_cleared, guarded_twice, used_under_a_stricter_test),
        *(indirect, gathered, gathered_flat, row_by_row, in_halves, cleared_and_partly_filled, modified_in_place),
        *(updating_in_place, writing_far_ahead, writing_odd_reading_even),
        *(around_a_loop_with_no_copies, read_by_each_thread),
    ],
    ids=lambda step: step.__name__,
)
def test_what_runs_ahead(step):
    scheduled = check(looped(step), *calls())
    assert scheduled.ahead == {"a"} and not scheduled.said("not prefetched")


@pytest.mark.parametrize("leaves", [False, True])
def test_continue_and_break(leaves):
    @T.prim_func
    def kernel(X: T.Tensor((9, 4, 4)), table: T.Tensor(9, "int32"), Y: T.Tensor((4, 4))):
        with T.Kernel(1):
            a = T.alloc_shared((4, 4), "float32")
            acc = T.alloc_fragment((4, 4), "float32")
            T.clear(acc)
            for k in T.Pipelined(9, num_stages=3):
                if table[k] == 0:
                    continue
                if leaves and table[k] > 9:
                    break
                T.copy(X[k, :, :], a)
                T.gemm(a, a, acc)
            T.copy(acc, Y)

    scheduled = check(kernel, (X, TABLE, np.zeros((4, 4), np.float32)))
    assert_same(scheduled.results[0][-1], (X @ X)[[0, 2] if leaves else TABLE != 0].sum(0))
    group = next(stmt for stmt in walk(scheduled.function.body) if isinstance(stmt, Async))
    assert scheduled.ahead == {"a"}
    assert "table" in {x.buffer.name for stmt in walk([group]) if stmt.binds for x in stmt.value.loads}


def test_several_products_in_a_body():
    def step(t, k):
        scores = T.alloc_fragment((4, 4), "float32")
        T.copy(t.X[k, :, :], t.a)
        T.gemm(t.a, t.a, scores, transpose_B=True, clear_accum=True)
        T.copy(t.Z[k, :, :], t.b)
        T.gemm(scores, t.b, t.acc)

    assert check(looped(step), *calls()).ahead == {"a", "b"}


def test_a_patch_matrix_is_gathered_ahead():
    @T.prim_func
    def kernel(Image: T.Tensor((1, 4, 4, 3)), W: T.Tensor((27, 4)), Y: T.Tensor((16, 4))):
        with T.Kernel(2) as b:
            patches = T.alloc_shared((8, 4), "float32")
            weights = T.alloc_shared((4, 4), "float32")
            acc = T.alloc_fragment((8, 4), "float32")
            T.clear(acc)
            for k in T.Pipelined(7, num_stages=3):
                T.im2col(Image, patches, b, k, 3, 1, 1, 1)
                T.copy(W[k * 4, 0], weights)
                T.gemm(patches, weights, acc)
            T.copy(acc, Y[b * 8, 0])

    assert check(kernel, (whole((1, 4, 4, 3)), whole((27, 4)), whole((16, 4)))).ahead == {"patches", "weights"}


def test_a_persistent_loop_takes_stages():
    @T.prim_func
    def kernel(X: T.Tensor((12, 20)), Y: T.Tensor((12, 20))):
        with T.Kernel(2) as worker:
            a = T.alloc_shared((4, 4), "float32")
            for y, x in T.Persistent([3, 5], 2, worker, group_size=2, num_stages=3):
                T.copy(X[y * 4, x * 4], a)
                for i, j in T.Parallel(4, 4):
                    Y[y * 4 + i, x * 4 + j] = a[3 - i, j]

    assert check(kernel, (whole((12, 20)), whole((12, 20), seed=1))).ahead == {"a"}


def carried(t, k):
    use(t)
    T.copy(t.X[k, :, :], t.a)


def partly_filled(t, k):
    T.copy(t.X[k, 0:3, :], t.a[0:3, :])
    use(t)


@T.macro
def partly_filled_and_all_updated(t, k):
    T.copy(t.X[k, 0:2, :], t.a[0:2, :])
    for i, j in T.Parallel(4, 4):
        t.a[i, j] = -t.a[i, j]
    use(t)


def into_nibbles(t, k):
    small = T.alloc_shared((4, 4), "int4")
    T.copy(t.X[k, :, :], small)
    T.copy(small, t.a)
    use(t)


@T.macro
def filled_but_for_one_element(t, k):
    for i in T.Parallel(16):
        t.a[i // 4, T.min(i, 14) % 4] = t.X[k, i // 4, T.min(i, 14) % 4]
    use(t)


@T.macro
def sometimes_refreshed(t, k):
    if t.table[k] > 0:
        T.copy(t.X[k, :, :], t.a)
    if t.table[k] >= 0:
        use(t)


@T.macro
def guarded_twice_across_a_change(t, k):
    if t.table[k] > 0:
        T.copy(t.X[k, :, :], t.a)
    t.table[k] = 1
    if t.table[k] > 0:
        use(t)


def writing_just_ahead(t, k):
    plain(t, k)
    T.copy(t.acc, t.X[k + 2, :, :])


def written_first(t, k):
    T.fill(t.X[k, :, :], 2)
    plain(t, k)


def rewriting_its_table(t, k):
    plain(t, t.table[k])
    T.fill(t.table[k + 1 : k + 2], 4)


def placed_by_the_result(t, k):
    plain(t, T.int32(t.acc[0, 0]) % 9)


def into_a_fragment(t, k):
    own = T.alloc_fragment((4, 4), "float32")
    T.copy(t.X[k, :, :], own)
    T.gemm(own, own, t.acc)
    T.copy(t.X[k, 0, :], t.a[0, :])
    T.gemm(t.a, t.a, t.acc)


def viewed(t, k):
    T.copy(t.X[k, :, :], t.a)
    T.copy(T.reshape(t.a, (16,))[4:8], t.Z[k, 0, :])


def placed_by_an_atomic(t, k):
    plain(t, T.atomic_load(t.table[k], "relaxed"))


@T.macro
def by_threads(t, k):
    thread = T.get_thread_binding()
    t.a[thread, 0] = t.X[k, thread, 1]
    use(t)


@T.macro
def one_element(t, k):
    t.a[0, 0] = t.X[k, 0, 0]
    use(t)


@T.macro
def counting_too(t, k):
    for i, j in T.Parallel(4, 4):
        t.a[i, j] = t.X[k, i, j]
        assert t.X[k, i, j] < 100
    use(t)


@T.macro
def with_a_leaving_thread(t, k):
    plain(t, k)
    if T.get_thread_binding() == k + 1:
        T.thread_return()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (carried, "a may keep values from before this iteration Fill all of it"),
        (partly_filled, "a may keep values"),
        (partly_filled_and_all_updated, "a may keep values"),
        (into_nibbles, "half a byte at a time Copy into a tile of 8 bits"),
        (filled_but_for_one_element, "a may keep values"),
        (sometimes_refreshed, "a may keep values"),
        (guarded_twice_across_a_change, "a may keep values"),
        (writing_just_ahead, "the loop may write, in X, what it reads Write to a tensor that the loop does not read."),
        (written_first, "may write, in X,"),
        (rewriting_its_table, "may write, in table,"),
        (placed_by_the_result, "it depends on acc, which the loop sets Index by the counter"),
        (into_a_fragment, "is not shared memory Copy into a T.alloc_shared tile first."),
        (viewed, "a has a view Copy into a tile of the shape"),
        (placed_by_an_atomic, "comes from an atomic or an exchange Work the place out"),
        (by_threads, "differs from thread to thread Write it with T.copy"),
        (one_element, "moves a single element Write it with T.copy"),
        (counting_too, "does more than move data Do the rest"),
        (with_a_leaving_thread, "may not run the loop together Make its bounds"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_stays_and_why(step, reason):
    scheduled = check(looped(step, before=ones), *calls(0, 7))
    assert not scheduled.ahead and reason in scheduled.said("not prefetched")


def test_a_tile_that_is_read_after_the_loop_stays_and_its_neighbour_does_not():
    def step(t, k):
        T.copy(t.X[k, :, :], t.a)
        T.copy(t.Z[k, :, :], t.b)
        T.gemm(t.a, t.b, t.acc)

    scheduled = check(looped(step, before=ones, after=use), *calls())
    assert scheduled.ahead == {"b"} and "a is read after the loop Use another" in scheduled.said("not prefetched")


def test_a_tile_that_is_refilled_before_its_next_use_runs_ahead():
    assert check(looped(plain, after=lambda t: plain(t, 3)), *calls(), native=False).ahead == {"a"}


def test_only_the_first_filling_of_a_reused_tile_runs_ahead():
    scheduled = check(looped(lambda t, k: (plain(t, k), plain(t, k + 1))), *calls())
    assert scheduled.ahead == {"a"} and "in use earlier in the iteration Give" in scheduled.said("not prefetched")


def test_only_the_inner_of_two_pipelines_runs_ahead():
    @T.macro
    def step(t, k):
        T.copy(t.Z[k, :, :], t.b)
        for j in T.Pipelined(k, num_stages=2):
            T.copy(t.X[j, :, :], t.a)
            T.gemm(t.a, t.b, t.acc)

    scheduled = check(looped(step), *calls(5))
    assert scheduled.ahead == {"a"} and "a loop inside this one is pipelined" in scheduled.said("not prefetched")


def test_a_loop_with_nothing_to_fetch_says_so():
    assert "fills no shared tile" in check(looped(lambda t, k: use(t), before=ones), *calls(3)).said("not pipelined")


def test_a_kernel_with_its_own_barriers_is_left_alone():
    func = T.PrimFunc(replace(looped(plain).function, manual_barriers=True))
    scheduled = check(func, *calls(4), native=False)
    assert not scheduled.ahead and "places its own barriers" in scheduled.said("not prefetched")


@pytest.mark.parametrize("disjoint", [True, False])
def test_the_conservative_variant_orders_arguments_that_may_overlap(disjoint):
    def step(t, k):
        plain(t, k)
        T.copy(t.a, t.Z[k + 1, :, :])

    scheduled = check(looped(step), (X, X.copy() if disjoint else X, *calls(6)[0][2:]), disjoint=disjoint)
    assert bool(scheduled.ahead) == disjoint


@pytest.mark.parametrize("order", ["relaxed", "release", "acquire", "acq_rel", "seq_cst"])
@pytest.mark.parametrize("is_written", [True, False])
def test_a_copy_stays_after_an_acquire_if_another_block_may_write_its_source(order, is_written):
    @T.macro
    def step(t, k):
        plain(t, k)
        for _ in T.Parallel(1):
            T.atomic_add(t.table[k], 1, memory_order=order)

    after = (lambda t: T.clear(t.X[0, :, :])) if is_written else None
    scheduled = check(looped(step, after=after), *calls(5), native=False)
    stays = is_written and order not in ("relaxed", "release")
    assert bool(scheduled.ahead) != stays
    assert (f"must follow the {order} access to table" in scheduled.said("not prefetched")) == stays


def test_a_raw_address_is_not_read_past_a_break():
    @T.prim_func
    def kernel(data: T.ptr, n: T.int32, Y: T.Tensor((4, 4))):
        X = T.make_tensor(data, (1 << 20, 4, 4), "float32")
        with T.Kernel(1):
            a = T.alloc_shared((4, 4), "float32")
            acc = T.alloc_fragment((4, 4), "float32")
            T.clear(acc)
            for k in T.Pipelined(1 << 20, num_stages=3):
                if k == n:
                    break
                T.copy(X[k, :, :], a)
                T.gemm(a, a, acc)
            T.copy(acc, Y)

    scheduled = check(kernel, (X.ctypes.data, 9, np.zeros((4, 4), np.float32)))
    assert not scheduled.ahead and "raw address that the loop may skip" in scheduled.said("not prefetched")


def test_liveness_visits_a_deep_nest_few_times(monkeypatch):
    @T.macro
    def step(t, k):
        for _ in T.grid(*[t.n] * 30):
            plain(t, k)

    visits, visit = [], Liveness._block
    monkeypatch.setattr(Liveness, "_block", lambda *args: visits.append(args) or visit(*args))
    Liveness(body := looped(step).function.body[0].body, allocated(body))
    assert 30 < len(visits) < 100


@pytest.mark.parametrize(("width", "rows", "prefetches"), [(256, 1, True), (256, 3, True), (8, 1, False)])
def test_the_cpu_prefetches_indirect_copies_of_a_size_that_gains(width, rows, prefetches):
    @T.prim_func
    def kernel(Table: T.Tensor((9, width)), Rows: T.Tensor(9, "int32"), Sum: T.Tensor((rows, width))):
        with T.Kernel(1):
            tile, total = T.alloc_shared((rows, width), "float32"), T.alloc_fragment((rows, width), "float32")
            T.clear(total)
            for k in T.Pipelined(9 // rows, num_stages=3):
                for row in range(rows):
                    T.copy(Table[Rows[k * rows + row], :], tile[row, :])
                for i, j in T.Parallel(rows, width):
                    total[i, j] += tile[i, j]
            T.copy(total, Sum)

    table, compiled = whole((9, width)), tw.compile(kernel, -1, target="cpu")
    chosen = np.where((TABLE % 9 == TABLE)[:, None], table[TABLE % 9], 0)
    assert_same(compiled(table, TABLE), chosen.reshape(-1, rows, width).sum(0))
    lowered = compiled._executable.lowered().lowered
    assert any(isinstance(stmt, Prefetch) for stmt in walk(lowered.body)) == prefetches
    assert ("prefetched 2 ahead" if prefetches else "left to the hardware") in said(compiled.explain(), "pipelined")


@pytest.mark.parametrize("stores", [24, 25])
def test_a_copy_is_compared_with_only_so_many_writes_to_its_tensor(stores):
    @T.prim_func
    def kernel(X: T.Tensor((5, 32)), Y: T.Tensor((4, 32))):
        with T.Kernel(1):
            tile = T.alloc_shared(32, "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k + 1, :], tile)
                T.copy(tile, Y[k, :])
                for column in list(range(stores)):
                    X[0, column] = k

    scheduled = check(kernel, (whole((5, 32)), whole((4, 32))), native=False)
    assert bool(scheduled.ahead) == (stores == 24)
    assert ("over 24 statements" in scheduled.said("not prefetched")) == (stores == 25)


def test_tiles_of_one_name_are_staged_in_the_order_that_they_are_filled():
    @T.prim_func
    def total(A: T.Tensor((8, 4, 32), "float32"), Out: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tiles = [T.alloc_shared((n + 1, 32), "float32") for n in range(8)]
            for k in T.Pipelined(4, num_stages=2):
                for tile in tiles:
                    T.copy(A[0 : tile.shape[0], k, :], tile)
                for j in T.Parallel(32):
                    Out[j] += sum(tile[tile.shape[0] - 1, j] for tile in tiles)

    staged = allocated(scheduled_form(total.function, tw.Schedule()).body)
    assert [tile.static_size for tile in staged] == [2 * (n + 1) * 32 for n in range(8)]
