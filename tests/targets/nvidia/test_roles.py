"""On sm_90a a warp-specialised kernel has the instructions that its author asked for, and no others in its loops."""

import re

import numpy as np
import pytest
from helpers import assert_same, whole
from specialized import relay, ring_gemm

import tilewright as tw
import tilewright.language as T


def source_of(kernel, target="cuda:sm_90a"):
    return tw.compile(kernel, -1, target=target).get_kernel_source()


def test_a_ring_is_tma_wgmma_and_mbarriers_with_one_barrier_of_the_block():
    source = source_of(ring_gemm(256, 256, 512, (128, 64, 64), consumers=2))
    assert re.findall(r"setmaxnreg\.(\w+)\S* (\d+)", source).count(("inc", "232")) == 2
    assert "setmaxnreg.dec.sync.aligned.u32 40" in source and ".maxnreg 168" in source
    assert sorted(re.findall(r"wgmma.wait_group\S* (\d)", source)) == ["0", "0", "1", "1"]
    assert source.count("cp.async.bulk.tensor") == 2 and "mbarrier.try_wait.parity" in source
    assert re.findall(r"\bbar\.\w+ \d+", source) == ["bar.sync 0"]
    assert not re.search(r"ld\.global|ld\.shared|ldmatrix|mma\.sync", source)


def test_a_row_goes_by_tma_too():
    assert "cp.async.bulk.tensor.2d" in source_of(relay())


@pytest.mark.parametrize("counts", [(40, 256), (44, 232), (40, 600)])
def test_registers_that_do_not_add_up_stay_as_they_are(counts):
    @T.prim_func
    def kernel(Y: T.Tensor((384,), "int32")):
        with T.Kernel(1, threads=384):
            for groups, count in zip([(0,), (1, 2)], counts, strict=True):
                with T.ws(*groups):
                    T.set_max_nreg(count, count > 100)
                    Y[T.get_thread_binding()] = count

    compiled = tw.compile(kernel, -1, target="sim:sm_90a")
    assert_same(compiled(), np.repeat(np.array(counts, np.int32), [128, 256]))
    assert "setmaxnreg" not in compiled.get_kernel_source()
    assert "every role keeps the same registers" in str(compiled.explain())


def test_a_threads_copy_and_a_bulk_store_are_asynchronous():
    @T.prim_func
    def kernel(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=32):
            tile, t = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            T.ptx_cp_async(T.address_of(tile[4 * t]), T.address_of(X[124 - 4 * t]), 4)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.tma_copy(tile, Y)

    compiled, x = tw.compile(kernel, -1, target="sim:sm_90a"), whole(128)
    assert_same(compiled(x), x.reshape(32, 4)[::-1].ravel())
    source = compiled.get_kernel_source()
    assert re.search(r"cp\.async\.c[ag]\.shared\.global.*, 16", source) and "bulk.tensor.1d.global.shared" in source
    assert "ld.global" not in source and "st.global" not in source
