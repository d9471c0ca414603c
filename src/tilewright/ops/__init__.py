"""The operator library: each operator is one tile program in the public language, for every target.

Operators take NumPy, CuPy or PyTorch arrays of any size and strides, in float32, float16 or bfloat16. They accumulate
in float32, and return the inputs' kind and dtype, in `out` if it is given. A kernel compiles on first use; after
calls with one token and with 512, no token count or batch size causes another compile.
"""

from tilewright.ops._attention import attention
from tilewright.ops._attention_backward import attention_backward
from tilewright.ops._conv2d import conv2d
from tilewright.ops._cross_entropy import cross_entropy, cross_entropy_backward
from tilewright.ops._elementwise import add, gated_activation, transpose
from tilewright.ops._fft import fft, ifft
from tilewright.ops._matmul import matmul
from tilewright.ops._moe import moe
from tilewright.ops._norms import layer_norm, layer_norm_backward, rms_norm
from tilewright.ops._pack import PackedWeight, pack, pack_gguf, pack_quantized
from tilewright.ops._rope import rope
from tilewright.ops._sample import sample
from tilewright.ops._softmax import softmax

__all__ = [
    "PackedWeight",
    "add",
    "attention",
    "attention_backward",
    "conv2d",
    "cross_entropy",
    "cross_entropy_backward",
    "fft",
    "gated_activation",
    "ifft",
    "layer_norm",
    "layer_norm_backward",
    "matmul",
    "moe",
    "pack",
    "pack_gguf",
    "pack_quantized",
    "rms_norm",
    "rope",
    "sample",
    "softmax",
    "transpose",
]
