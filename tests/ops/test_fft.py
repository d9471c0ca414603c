import numpy as np
import pytest
import torch
from helpers import assert_near, noise, on_each_kind_of_target, slow

from tilewright import ops
from tilewright.ops import tiles

pytestmark = pytest.mark.sweep("gfx950")


def signal(*shape):
    return noise(shape) + 1j * noise(shape, seed=1)


def check(name, x, target=None):
    assert_near(getattr(ops, name)(x, target=target), getattr(np.fft, name)(x.astype(complex)), "complex64")


def test_on_each_target(target):
    """The inverse is the forward program, with a swap and a factor around it."""
    check("ifft", signal(3, 256), target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n"),
    [*(("fft", n) for n in (1, 2, 32, 210, 11, 2048)), *(("ifft", n) for n in (1, 2, 97, 1 << 16))],
)
def test_lengths(name, n):
    check(name, signal(2, 3, n))


@on_each_kind_of_target(usual="cpu")
@pytest.mark.parametrize(("name", "n"), [("ifft", 840), slow("fft", 131), slow("fft", 7**4)])
def test_lengths_that_take_more_than_two_launches(target, monkeypatch, name, n):
    monkeypatch.setattr(tiles, "fft_points", lambda _: (8, 16))
    check(name, signal(2, n), target)


def test_a_strided_tensor_and_lazy_views():
    x = torch.from_numpy(signal(8, 5))
    for view in (x.T.conj(), x.conj(), x._neg_view()):
        assert_near(ops.fft(view).numpy(), torch.fft.fft(view.to(torch.complex128)).numpy(), "complex64")
