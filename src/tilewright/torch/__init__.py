"""Tilewright in PyTorch: kernels as custom operators, and differentiable forms of `tilewright.ops`."""

from tilewright.torch.functions import attention, conv2d, cross_entropy, layer_norm, matmul, rms_norm, softmax
from tilewright.torch.hugging_face import register_with_transformers
from tilewright.torch.registration import custom_op

__all__ = [
    "attention",
    "conv2d",
    "cross_entropy",
    "custom_op",
    "layer_norm",
    "matmul",
    "register_with_transformers",
    "rms_norm",
    "softmax",
]
