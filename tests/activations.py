"""PyTorch's forms of the operators' activations."""

from functools import partial

from torch.nn.functional import gelu, relu, silu

ACTIVATIONS = {"relu": relu, "gelu": gelu, "gelu_tanh": partial(gelu, approximate="tanh"), "silu": silu}
