"""Tilewright in PyTorch: kernels as custom operators, and differentiable forms of `tilewright.ops`."""

from tilewright.torch.functions import attention, cross_entropy, layer_norm, matmul, rms_norm, softmax
from tilewright.torch.registration import custom_op

__all__ = ["attention", "cross_entropy", "custom_op", "layer_norm", "matmul", "rms_norm", "softmax"]
