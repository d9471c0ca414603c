"""The checker finds each mistake that can be made with roles and barriers, and lets what real kernels do pass."""

import numpy as np
import pytest
from helpers import assert_same, whole
from specialized import MANUAL, relay, ring_gemm, turns

import tilewright as tw
import tilewright.language as T


def check(kernel, *arguments, configs=None):
    return tw.compile(kernel, -1, target="interpret", pass_configs=configs)(*arguments)


def report(kernel, *arguments, configs=None):
    with pytest.raises(tw.KernelError) as caught:
        check(kernel, *arguments, configs=configs)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (
            "no release",
            ["deadlock", "128 to 255 waits on free[0] for parity 0", "128 of its 128", "# consumer", "# producer"],
        ),
        ("parity", ["deadlock", "0 to 127 waits on full[0] for parity 0", "# consumer", "# producer"]),
        ("count", ["deadlock", "phase 0 lacks 32 of its 160 arrivals"]),
        ("bytes", ["deadlock", "512 bytes that were announced but never delivered"]),
        ("unawaited", ["race on ring[0, ", "before this load is awaited", "# read", "# load"]),
        ("early release", ["race on ring[0, ", "released too early", "# read", "# load"]),
        ("late load", ["issued after its phase has ended", "# load"]),
        ("straddle", ["128 arrivals of the role of threads 128 to 255 straddle", "# publish"]),
        ("index", ["index 2 is outside the 2 mbarriers free", "# release"]),
    ],
)
def test_a_fault_in_a_ring(fault, expected):
    text = report(relay(fault=fault), whole((5, 128)))
    assert [part for part in expected if part not in text] == [], text


def test_a_slot_is_released_while_a_gemm_reads_it():
    text = report(
        ring_gemm(64, 64, 256, fault="running gemm"), whole((64, 256), "float16"), whole((256, 64), "float16")
    )
    assert (
        "a running GEMM by the role of threads 128 to 255 reads it" in text
        and "released too early" in text
        and "# gemm" in text
    )


def test_a_tile_is_overwritten_while_a_store_reads_it():
    @T.prim_func
    def kernel(Y: T.Tensor((2, 64), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64,), "float32")
            for k in T.serial(2):
                T.fill(tile, k)
                T.tma_copy(tile, Y[k, :])

    assert "a bulk store by the block reads it" in report(kernel)


@pytest.mark.parametrize("awaited", ["nothing", "an older group"])
def test_a_copy_is_read_before_its_wait(awaited):
    @T.prim_func
    def kernel(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64,), "float32")
            T.async_copy(X, tile)
            if awaited != "nothing":
                T.ptx_wait_group(1)
            T.copy(tile, Y)

    assert "used before its load is awaited" in report(kernel, whole(64))


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_wait_can_be_overtaken_whichever_role_runs_first(waiter):
    @T.prim_func
    def kernel(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=64):
            tick = T.alloc_barrier(32)
            if T.get_warp_idx() == waiter:
                for k in T.serial(2):
                    T.barrier_wait(tick, k)  # slow
                Y[0] = 1
            else:
                for _ in T.serial(2):
                    T.barrier_arrive(tick)

    assert "overtaken by two phases of tick[0]" in (text := report(kernel)) and "# slow" in text


def test_a_wait_skips_a_phase_that_it_knows_nothing_of():
    @T.prim_func
    def kernel(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=64):
            tick = T.alloc_barrier(32)
            if T.get_thread_binding() < 32:
                T.barrier_arrive(tick)
                T.barrier_arrive(tick)
            else:
                T.barrier_wait(tick, 1)
                Y[0] = 1

    assert "overtaken" in report(kernel)


def test_a_load_by_a_role_that_never_arrives():
    @T.prim_func
    def kernel(X: T.Tensor((32,), "float32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=64):
            tile, full = T.alloc_shared((32,), "float32"), T.alloc_barrier(32)
            if T.get_thread_binding() < 32:
                T.tma_copy(X, tile, barrier=full)
            else:
                T.barrier_arrive(full)
                T.barrier_wait(full, 0)
                T.copy(tile, Y)

    assert "can be issued after its phase of full[0] has ended" in report(kernel, whole(32))


def test_unequal_counts_on_one_number():
    assert "unequal counts on barrier 100" in report(turns(counts=(256, 192)), whole(128, "int32"))


def test_a_numbered_barrier_that_nobody_else_comes_to():
    @T.prim_func
    def kernel(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            with T.ws(0):
                T.sync_threads(3, 256)
                Y[0] = 1

    text = report(kernel)
    assert "deadlock: the role of threads 0 to 127 waits at barrier 3, which lacks 128 of its 256 arrivals" in text
    assert "threads 128 to 255 has ended" in text


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (lambda a, acc: T.sync_threads(), "thread 144 does not reach a barrier"),
        (lambda a, acc: T.sync_threads(1, 128), "only part of a warp"),
        (lambda a, acc: T.wgmma_gemm(a, a, acc, clear_accum=True), "only part of its role reaches this GEMM"),
    ],
)
def test_part_of_a_role_reaches_a_collective(collective, expected):
    @T.prim_func
    def kernel(X: T.Tensor((256,), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            with T.ws(1):
                if X[T.get_thread_binding()] < 144:
                    collective(a, acc)

    assert expected in report(kernel, np.arange(256, dtype=np.int32))


@pytest.mark.parametrize("configs", [None, MANUAL])
def test_nothing_orders_the_branches_of_one_if_or_with_manual_barriers_consecutive_roles(configs):
    @T.prim_func
    def kernel(Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=256):
            tile, t = T.alloc_shared((64,), "float32"), T.get_thread_binding()
            with T.ws(-1):
                if t < 128:
                    T.fill(tile, 1)
                elif not configs:
                    T.copy(tile, Y)
                if t >= 128 and configs is not None:
                    T.copy(tile, Y)

    assert "Nothing orders the two roles" in report(kernel, configs=configs)


def test_the_liberties_of_real_kernels_are_no_faults():
    @T.prim_func
    def kernel(X: T.Tensor((6, 32), "float32"), Y: T.Tensor((2, 32), "float32")):
        with T.Kernel(1, threads=192):
            tile, totals = T.alloc_shared((32,), "float32"), T.alloc_shared((2, 32), "float32")
            full, free, meet = T.alloc_barrier(1), T.alloc_barrier(64), T.alloc_barrier(64)
            unobserved, t = T.alloc_barrier(500), T.get_thread_binding()
            if t < 64:
                total = T.alloc_var("float32")
                for k in T.serial(6):
                    T.barrier_wait(full, k % 2)  # A barrier at which this role never arrives.
                    total += tile[t % 32]
                    T.barrier_arrive(free)
                    T.barrier_arrive(unobserved)
                totals[t // 32, t % 32] = total
                T.barrier_arrive(meet)  # A rendezvous.
                T.barrier_wait(meet, 0)
                Y[t // 32, t % 32] = totals[1 - t // 32, 31 - t % 32]
                T.named_barrier_arrive(7, 128)  # Left over.
            elif t < 160:  # The last warp has no role.
                for k in T.serial(6):
                    if k > 0:
                        T.barrier_wait(free, (k - 1) % 2)
                    if t == 64:  # The role's other warps wait too, and never arrive.
                        T.tma_copy(X[k, :], tile, barrier=full)
                        T.barrier_arrive(full)

    x = whole((6, 32))
    assert_same(check(kernel, x, configs=MANUAL), np.stack([x.sum(0)[::-1]] * 2))
