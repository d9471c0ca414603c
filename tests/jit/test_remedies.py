"""Each remedy that `explain()` offers for the CPU removes its warning, and leaves the result as it was."""

import numpy as np
import pytest
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T

CASES = {}


def case(kind, remedy):
    """The macro is a block's body, written as the warning finds it or, if `mended`, as its remedy says."""

    def register(body):
        CASES[body.__name__] = kind, remedy, T.macro(body)

    return register


@case("strided", "Run a T.Parallel index along its contiguous axis")
def down_a_column(X, Y, mended):
    if mended:
        for i, j in T.Parallel(64, 64):
            Y[i, j] = X[i, j] + 1
    else:
        for j in T.serial(64):
            for i in T.Parallel(64):
                Y[i, j] = X[i, j] + 1


@case("transpose", "give both one layout")
def transposed(X, Y, mended):
    a, flipped = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
    for i, j in T.Parallel(64, 64):
        a[i, j] = X[0, j] * X[0, i]
    T.copy(a, X)
    (T.copy if mended else T.transpose)(a, flipped)
    T.copy(flipped, Y)


@case("scalar", "the same bounds in every iteration")
def chasing(X, Y, mended):
    for j in T.Parallel(64):
        at = T.alloc_var("int32", j)
        if mended:
            for _ in T.serial(64):
                if at < 60 and X[0, at] < 2:
                    at += 1
        else:
            while at < 60 and X[0, at] < 2:
                at += 1
        Y[0, j] = at


@case("serial", "T.reduce_sum")
def running_total(X, Y, mended):
    terms, total = T.alloc_fragment(64, "float32"), T.alloc_fragment(1, "float32")
    if mended:
        for j in T.Parallel(64):
            terms[j] = X[0, j] * X[1, j]
        T.reduce_sum(terms, total, dim=0)
    else:
        total[0] = 0
        for j in T.serial(64):
            total[0] += X[0, j] * X[1, j]
    Y[0, 0] = total[0]


@case("atomic", "update it plainly")
def scattered(X, Y, mended):
    for j in T.Parallel(32):
        if mended:
            Y[0, 2 * j] += X[0, j]
            Y[0, 2 * j + 1] += 1
        else:
            T.atomic_add(Y[0, 2 * j], X[0, j])
            T.atomic_max(Y[0, 2 * j + 1], 1)


@case("cache", "Remove the hint")
def hinted(X, Y, mended):
    a, b = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
    T.copy(X[0, :], a)
    T.copy(a, b, **({} if mended else {"eviction_policy": "evict_first"}))
    T.copy(b, Y[0, :])


@case("not coalesced", "Give it a fixed extent")
def triangle(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    for i in T.serial(4):
        for k in T.Pipelined(4 if mended else i + 1, num_stages=2):
            if k <= i:
                T.copy(X[k, :], tile)
                for j in T.Parallel(64):
                    Y[i, j] += tile[j]


@case("not coalesced", "under an `if` instead")
def leaving(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    for i in T.serial(4):
        for k in T.Pipelined(4, num_stages=2):
            if not mended and X[0, 0] + k > i:
                break
            if X[0, 0] + k <= i:
                T.copy(X[k, :], tile)
                for j in T.Parallel(64):
                    Y[i, j] += tile[j]


@case("not coalesced", "memory that the loops leave alone")
def reading_between(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    Y[0, 0] = X[0, 0]
    for i in T.serial(4):
        first = (X if mended else Y)[0, 0]
        for k in T.Pipelined(4, num_stages=2):
            T.copy(X[k, :], tile)
            for j in T.Parallel(64):
                Y[(i + 1) % T.int32(X[0, 1] * 0 + 64), j] += tile[j] * first


def fetching(remedy):
    return case("not prefetched", remedy)


@T.macro
def add(tile, Y):
    for j in T.Parallel(64):
        Y[0, j] += tile[j]


@fetching("Fill all of it before each use")
def half_filled(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    T.clear(tile)
    for k in T.Pipelined(4, num_stages=2):
        if mended:
            T.clear(tile)
        T.copy(X[k, :32], tile[:32])
        add(tile, Y)


@fetching("Use another tile there")
def read_afterwards(X, Y, mended):
    tile, last = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
    for k in T.Pipelined(4, num_stages=2):
        T.copy(X[k, :], tile)
        add(tile, Y)
    if mended:
        T.copy(X[3, :], last)
    add(last if mended else tile, Y)


@fetching("Give each copy a tile of its own")
def filled_twice(X, Y, mended):
    tile, other = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
    for k in T.Pipelined(4, num_stages=2):
        T.copy(X[k, :], tile)
        add(tile, Y)
        T.copy(X[k + 4, :], other if mended else tile)
        add(other if mended else tile, Y)


@fetching("Copy into a T.alloc_shared tile first")
def into_a_fragment(X, Y, mended):
    tile, other = T.alloc_shared(64, "float32"), (T.alloc_shared if mended else T.alloc_fragment)(64, "float32")
    for k in T.Pipelined(4, num_stages=2):
        T.copy(X[k, :], tile)
        T.copy(X[k + 4, :], other)
        add(tile, Y)
        add(other, Y)


@fetching("Copy into a tile of the shape that is used")
def viewed(X, Y, mended):
    tile = T.alloc_shared(64 if mended else (1, 64), "float32")
    for k in T.Pipelined(4, num_stages=2):
        T.copy(X[k, :], tile)
        add(tile if mended else T.reshape(tile, (64,)), Y)


@fetching("Index by the counter")
def counted_by_hand(X, Y, mended):
    tile, row = T.alloc_shared(64, "float32"), T.alloc_var("int32", 0)
    for k in T.Pipelined(4, num_stages=2):
        T.copy(X[2 * k if mended else row, :], tile)
        add(tile, Y)
        row += 2


@fetching("Write it with T.copy or T.Parallel")
def by_threads(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    for k in T.Pipelined(4, num_stages=2):
        if mended:
            T.copy(X[k, :], tile)
        else:
            tile[T.get_thread_binding()] = X[k, T.get_thread_binding()]
        add(tile, Y)


@fetching("Make this one T.serial")
def nested(X, Y, mended):
    outer, inner = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
    for i in T.serial(4) if mended else T.Pipelined(4, num_stages=2):
        T.copy(X[i, :], outer)
        add(outer, Y)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(X[k, :], inner)
            add(inner, Y)


@fetching("Write to a tensor that the loop does not read")
def overwritten(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    for k in T.Pipelined(4, num_stages=2):
        T.copy(X[k, :], tile)
        add(tile, Y)
        if not mended:
            T.copy(X[k + 1, :], X[k + 1, :])
            X[k + 1, 0] += 0


@fetching("Work the place out before the loop")
def from_a_ticket(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    first = T.warp_reduce_max(T.int32(X[0, 0]) * 0) if not mended else 0
    for k in T.Pipelined(4, num_stages=2):
        T.copy(X[k + (first if mended else T.warp_reduce_max(first)), :], tile)
        add(tile, Y)


@fetching("Make its bounds and exits the same")
def unequal_trips(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    for k in T.Pipelined(4 if mended else 3 + T.get_thread_binding() % 2, num_stages=2):
        T.copy(X[k, :], tile)
        add(tile, Y)


@fetching("Do the rest in a statement of its own")
def also_checking(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    for k in T.Pipelined(4, num_stages=2):
        for j in T.Parallel(64):
            tile[j] = X[k, j]
            if not mended:
                T.device_assert(X[k, j] < 99)
        add(tile, Y)


@fetching("Copy into a tile of 8 bits or more")
def in_nibbles(X, Y, mended):
    tile = T.alloc_shared(64, "int8" if mended else "int4")
    for k in T.Pipelined(4, num_stages=2):
        for j in T.Parallel(64):
            tile[j] = T.int32(X[k, j])
        add(tile, Y)


@fetching("Synchronise before the loop")
def acquiring(X, Y, mended):
    tile = T.alloc_shared(64, "float32")
    X[63, 63] = 0
    if mended:
        T.atomic_load(X[63, 63], "acquire")
    for k in T.Pipelined(4, num_stages=2):
        if not mended:
            T.atomic_load(X[63, 63], "acquire")
        T.copy(X[k, :], tile)
        add(tile, Y)


@pytest.mark.parametrize("name", CASES)
def test_a_remedy_works(name):
    (kind, remedy, body), results = CASES[name], []
    for mended in (False, True):

        @T.prim_func
        def kernel(X: T.Tensor((64, 64)), Y: T.Tensor((64, 64))):
            with T.Kernel(1, threads=64):
                body(X, Y, mended)  # noqa: B023

        compiled = tw.compile(kernel, target="cpu")
        warnings = [(warning["kind"], warning["remedy"]) for warning in compiled.explain().to_dict()["warnings"]]
        if mended:
            assert kind not in dict(warnings)
        else:
            assert any(found == kind and remedy in text for found, text in warnings), warnings
        compiled(whole((64, 64)), y := np.zeros((64, 64), "f"))
        results.append(y)
    assert_same(*results)
    assert results[0].any()


def test_the_remedies_in_a_kernels_declarations_work():
    def warnings(stride, options):
        @T.prim_func
        def kernel(X: T.StridedTensor((4, 64), (64, stride)), Y: T.Tensor((1, 64))):
            with T.Kernel(1, threads=64):
                tile = T.alloc_shared(64, "float32")
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(X[k, :], tile)
                    add(tile, Y)

        return str(tw.compile(kernel, pass_configs=options).explain().to_dict()["warnings"])

    assert "If a stride is always 1, declare it so" in warnings(T.dynamic("stride"), {})
    assert "Leave TL_DISABLE" in warnings(1, {"tl.disable_thread_storage_sync": True})
    assert warnings(1, {}) == "[]"


def test_a_bound_lets_a_raw_address_be_fetched_ahead():
    def warnings(is_bounded):
        @T.prim_func
        def kernel(address: T.ptr, Y: T.Tensor((1, 64))):
            X = T.make_tensor(address, (2, 64), "float32")
            with T.Kernel(1):
                tile, total = T.alloc_shared(64, "float32"), T.alloc_fragment((1, 64), "float32")
                T.clear(total)
                for k in T.Pipelined(2 if is_bounded else 4, num_stages=2):
                    T.copy(X[k, :], tile)
                    add(tile, total)
                    if not is_bounded and k == 1:
                        break
                T.copy(total, Y)

        return str(tw.compile(kernel).explain().to_dict()["warnings"])

    assert "Bound the loop" in warnings(False) and warnings(True) == "[]"
