"""A TileLang script on a machine that has a GPU."""

import multiprocessing

import pytest
import torch
from hardware import GPU
from on_gpu import assert_equal, axpy, tensor

import tilewright as tw

pytestmark = pytest.mark.gpu


def script(forced):
    zeros = torch.zeros
    tw.compat.install(forced)
    import tilelang
    from tilelang.carver.arch import driver

    assert torch.zeros is zeros and not torch.zeros(1).is_cuda
    assert driver.get_num_sms() == GPU.properties.multiprocessors
    x = tensor(8)
    for target in (None, f"{GPU.vendor} -arch=any", {"kind": GPU.vendor}):
        kernel = tilelang.compile(axpy, -1, target=target)
        assert GPU.architecture.name in kernel.get_kernel_source()
    assert_equal(kernel(x, 1, x), 2 * x)


@pytest.mark.parametrize("is_forced", [False, True])
def test_nothing_is_redirected(machine, is_forced, capfd):
    """Installing is for good, so it is done in a child."""
    child = multiprocessing.get_context("fork").Process(target=script, args=[GPU.vendor if is_forced else None])
    child.start()
    child.join()
    assert (child.exitcode, capfd.readouterr().err) == (0, "")
