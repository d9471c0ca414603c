"""PyTorch's own samples of each operator that the backend lowers, beside eager mode.

They run on the interpreter, unless TILEWRIGHT_TEST_TARGET names another target.
"""

import math
import os
from copy import deepcopy
from functools import cache
from itertools import islice

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.torch.backend import reports

words = str.split

POINTWISE = words("""
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf
    sigmoid hypot add sub rsub mul div floor_divide remainder reciprocal pow neg abs sign sgn floor ceil trunc round
    maximum minimum clamp clamp_min clamp_max where bitwise_and bitwise_or bitwise_xor bitwise_not eq ne lt le gt ge
    isnan isinf logical_not logical_and logical_or logical_xor addcmul addcdiv masked_fill nn.functional.silu
    nn.functional.gelu nn.functional.relu nn.functional.leaky_relu nn.functional.elu nn.functional.hardtanh
    nn.functional.hardsigmoid nn.functional.hardswish nn.functional.softplus nn.functional.mish nn.functional.threshold
    nn.functional.glu nn.functional.mse_loss
""")
MOVEMENT = words("""
    clone float int bool byte bfloat16 full full_like fill zeros zeros_like new_zeros ones ones_like new_ones new_full
    scalar_tensor arange flip cat stack constant_pad_nd slice_scatter select_scatter tril triu roll repeat
    nn.functional.pixel_shuffle nn.functional.pixel_unshuffle
""")
VIEWS = words("""
    view reshape squeeze unsqueeze permute transpose t expand slice select split split_with_sizes unbind as_strided
""")
REDUCTIONS = words("""
    sum mean amax amin max min any all var var_mean std softmax log_softmax native_layer_norm nn.functional.rms_norm
    nn.functional.group_norm nn.functional.batch_norm nn.functional.max_pool2d nn.functional.avg_pool2d
""")
PRODUCTS = words("""
    mm bmm addmm baddbmm nn.functional.conv1d nn.functional.conv2d nn.functional.conv_transpose1d
    nn.functional.conv_transpose2d nn.functional.scaled_dot_product_attention
""")
DTYPES = [getattr(torch, name) for name in words("float32 bfloat16 int64 float32 bool float64 uint8 float16")]
WITHOUT_SPECIAL_VALUES = *PRODUCTS, "var_mean", "int", "byte"
"""Which infinities survive a product or a running mean depends on its order, and their integers are undefined."""
COUNT = int(os.environ.get("TILEWRIGHT_TEST_SAMPLES", 12))
"""How many samples each operator gets, taken evenly from all that PyTorch has."""

pytestmark = pytest.mark.slow


@cache
def samples(name, variant, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name == name and {*DTYPES} & {*info.supported_dtypes("cpu")}]
    info = infos[variant % len(infos)]
    dtype = next(found for found in (dtype, torch.float32, torch.int64) if info.supports_dtype(found, "cpu"))
    return info.op, list(islice(info.sample_inputs("cpu", dtype), 300))


def with_special_values(x):
    x = x.contiguous().clone()
    if x.is_floating_point() and x.numel() > 4:
        x.view(-1)[:5] = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0])
    return x


def forms(name, sample):
    """The sample as it is, not contiguous, with special values, and with a second operand of another type."""
    first, *others = sample.input, *sample.args
    yield first, *others
    yield (spread := sample.noncontiguous()).input, *spread.args
    if name not in WITHOUT_SPECIAL_VALUES:
        yield tree_map_only(torch.Tensor, with_special_values, first), *others
    if name in POINTWISE and others and isinstance(others[0], torch.Tensor):
        yield first, others[0].to(torch.int32 if others[0].is_floating_point() else torch.float32), *others[1:]
    if name in ("div", "floor_divide", "remainder"):  # Only a divisor that cannot be zero is compiled for integers.
        yield first.long(), -3


def cases(name):
    """Each is a function, its arguments and its keywords, which eager mode accepts."""
    for number in range(COUNT):
        function, given = samples(name, number, DTYPES[number % len(DTYPES)])
        sample = given[number * len(given) // COUNT]
        arguments = (options := list(forms(name, sample)))[(number + number // len(DTYPES)) % len(options)]
        keywords = {key: value for key, value in sample.kwargs.items() if key not in ("dropout_p", "return_indices")}
        try:
            function(*tree_map_only(torch.Tensor, torch.clone, arguments), **keywords)
        except (RuntimeError, TypeError):
            continue
        yield function, arguments, keywords


def check(name, target):
    functions, *inputs = zip(*cases(name), strict=True)

    def run_all(*tensors):
        given = iter(tensors)
        filled = tree_map_only(torch.Tensor, lambda _: next(given), inputs)
        results = [function(*args, **keywords) for function, args, keywords in zip(functions, *filled, strict=True)]
        return tree_map_only(torch.Tensor, torch.clone, results) if name in VIEWS else results

    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    # Dynamo cannot follow the samples' wrappers, so it is given the operators that they call.
    traced = make_fx(run_all, pre_dispatch=True)(*map(torch.clone, tensors))
    found = torch.compile(traced, backend="tilewright", options={"target": target}, fullgraph=True)(*deepcopy(tensors))
    for ours, theirs, *case in zip(found, run_all(*tensors), *inputs, strict=True):
        for actual, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
            is_narrow = any(getattr(x, "dtype", None) in (torch.bfloat16, torch.float16) for x in (*case[0], expected))
            tolerance = (2e-2 if is_narrow else 2e-5) * expected.is_floating_point()
            scale = float(expected.abs().max()) if name in PRODUCTS and expected.numel() else 1
            torch.testing.assert_close(
                actual,
                expected,
                rtol=tolerance,
                atol=tolerance * scale,
                equal_nan=True,
                msg=lambda text, case=case: f"{text}\n{case}",
            )
    assert reports[-1].launches


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*POINTWISE, *MOVEMENT, *VIEWS, *REDUCTIONS, *PRODUCTS])
def test_an_operator_agrees_with_eager_mode(name):
    with torch.backends.mkldnn.flags(enabled=False):  # What it makes of an infinity depends on the CPU.
        check(name, os.environ.get("TILEWRIGHT_TEST_TARGET", "interpret"))
