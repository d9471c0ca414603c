"""Launches whose blocks wait, on a GPU that holds few of them and starts them in any order."""

import numpy as np
import pytest
from gpus import remarks
from helpers import assert_same, refused, whole
from waiting import counter_barrier, relay, stream_sums, swap_rows

import tilewright as tw
import tilewright.language as T
from tilewright.compat.gpus import simulated_gpu
from tilewright.runtime.gpu.simulated import SimulatedDevice, SimulatedNvidia
from tilewright.runtime.target import architecture_named
from tilewright.sim.launch import Launch
from tilewright.targets.amd.architectures import ARCHITECTURES as AMD
from tilewright.targets.gpu.program import Kernel
from tilewright.targets.nvidia.architectures import ARCHITECTURES as NVIDIA

pytestmark = pytest.mark.slow


@pytest.fixture
def small(monkeypatch):
    """It holds two blocks, and starts the last first."""
    run = Launch.run

    def backwards(launch, grid, new_block):
        return run(launch, grid, lambda index: new_block((grid[0] - 1 - index[0], 0, 0)))

    monkeypatch.setattr(Launch, "run", backwards)
    monkeypatch.setattr(SimulatedDevice, "resident_blocks", lambda *_: 2)


def test_a_wait_for_an_earlier_block_needs_no_room(gpu, small):
    x = whole((7, 96), "int32")
    found = tw.compile(relay(7, -1, T.atomic_load), -1, target=gpu)(x, np.zeros(7, np.int32))
    assert_same(found, np.cumsum(x, 0, np.int32))


def test_a_barrier_for_more_blocks_than_fit_is_a_deadlock(gpu, small):
    with pytest.raises(tw.KernelError, match="deadlock"):
        tw.compile(counter_barrier(3, 1), -1, target=gpu)(whole((3, 40), "int32"), np.zeros(1, np.int32))


def test_tickets_start_again_in_each_launch(gpu, small):
    @T.prim_func
    def kernel(Turn: T.Tensor(1, "int32"), Order: T.Tensor(12, "int32")):
        for step in T.serial(2):
            with T.Kernel(2, 3, threads=1) as (bx, by):
                while T.atomic_load(Turn[0]) != step * 6 + by * 2 + bx:
                    pass
                Order[T.atomic_add(Turn[0], 1, return_prev=True)] = 10 * by + bx

    assert tw.compile(kernel, -1, target=gpu)(np.zeros(1, np.int32)).tolist() == [0, 1, 10, 11, 20, 21] * 2


def test_a_grid_that_cannot_be_resident_is_refused(gpu):
    kernel = tw.compile(swap_rows(), target=gpu)
    with pytest.raises(tw.DeviceError, match=r"has 2,000 blocks, and the GPU can hold (972|1,716|1,216) of them"):
        kernel(np.zeros((2000, 1 << 14), np.int8))


@pytest.mark.parametrize("name", [*NVIDIA, *AMD])
def test_a_block_for_each_multiprocessor_that_a_script_is_told_of_fits(name):
    architecture = architecture_named(name)
    largest = Kernel("largest", 1024, architecture.max_shared_bytes, (), (), "coresident")
    room = SimulatedNvidia(architecture).resident_blocks(None, largest)
    assert room == simulated_gpu(f"sim:{name}").multi_processor_count


def test_an_update_that_signals_is_a_release_by_default(nvidia):
    x, kernel = whole((3, 7, 16), "int32"), tw.compile(stream_sums(3, 7, 5, None, None), -1, target=nvidia)
    assert_same(kernel(x, *np.zeros((2, 3), np.int32)), x.sum(1, dtype=np.int32))
    assert "atom.acq_rel.gpu.global.max" in kernel.get_kernel_source()
    assert "start in order" in remarks(kernel, "waits")[0]


def test_blocks_that_wait_have_a_large_temporary_each(gpu):
    @T.prim_func
    def kernel(X: T.Tensor((2, 9001), "int32"), Flag: T.Tensor(1, "int32")):
        with T.Kernel(2) as b:
            if T.get_thread_binding() == 0:
                T.atomic_add(Flag[0], 1)
                while T.atomic_load(Flag[0]) < 2:
                    pass
            T.copy(X[b, :9000], X[b, 1:])

    x = whole((2, 9001), "int32")
    tw.compile(kernel, target=gpu)(moved := x.copy(), np.zeros(1, np.int32))
    assert_same(moved, np.hstack([x[:, :1], x[:, :-1]]))


def test_many_searches_are_not_taken_for_a_deadlock(gpu, monkeypatch):
    monkeypatch.setattr("tilewright.sim.launch._IDLE_TURNS", 100)

    @T.prim_func
    def kernel(Next: T.Tensor(200, "int32"), Roots: T.Tensor(4, "int32")):
        with T.Kernel(4, threads=1) as b:
            node = T.alloc_var("int32", b)
            while T.atomic_load(Next[node]) != node:
                node += 1
            Roots[b] = node

    assert tw.compile(kernel, -1, target=gpu)(np.full(200, 199, np.int32)).tolist() == [199] * 4


def test_a_failed_assertion_ends_a_grid_barrier(gpu):
    with refused("is positive", tw.KernelError):

        @T.prim_func
        def kernel(X: T.Tensor(3, "int32")):
            with T.Kernel(3) as b:
                mine = X[b]
                assert mine > 0, "it is positive"  # here
                T.sync_grid()
                X[2 - b] = mine

        tw.compile(kernel, target=gpu)(np.array([1, 0, 1], np.int32))
