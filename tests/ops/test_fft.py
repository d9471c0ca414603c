import numpy as np
import pytest
import torch
from helpers import assert_near, noise

from tilewright import ops


def signal(*shape):
    return noise(shape) + 1j * noise(shape, seed=1)


def check(x, target=None):
    assert_near(ops.fft(x, target=target), np.fft.fft(x.astype(complex)), "complex64")
    assert_near(ops.ifft(x, target=target), np.fft.ifft(x.astype(complex)), "complex64")


def test_on_each_target(target):
    check(signal(3, 256), target)


@pytest.mark.parametrize("n", [1, 2, 32, 210, 97, 2048, 1 << 16])
def test_lengths(n):
    check(signal(2, 3, n))


def test_a_strided_tensor_and_a_conjugate_view():
    x = torch.from_numpy(signal(64, 5)).T.conj()
    assert_near(ops.fft(x).numpy(), np.fft.fft(x.resolve_conj().numpy().astype(complex)), "complex64")
