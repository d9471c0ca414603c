import pytest
import torch

from tilewright.torch.backend import reports


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    torch.manual_seed(0)
    reports.clear()
