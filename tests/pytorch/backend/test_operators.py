"""PyTorch's own samples of each operator that the backend lowers, beside eager mode."""

import math
from functools import cache
from itertools import cycle

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.torch.backend import functions, lowering, reports

POINTWISE = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf
    sigmoid hypot add sub rsub mul div floor_divide remainder reciprocal pow neg abs sign sgn floor ceil trunc round
    maximum minimum clamp clamp_min clamp_max where bitwise_and bitwise_or bitwise_xor bitwise_not eq ne lt le gt ge
    isnan isinf logical_not logical_and logical_or logical_xor addcmul addcdiv masked_fill
    nn.functional.silu nn.functional.gelu nn.functional.relu nn.functional.leaky_relu nn.functional.elu
    nn.functional.hardtanh nn.functional.hardsigmoid nn.functional.hardswish nn.functional.softplus nn.functional.mish
    nn.functional.threshold nn.functional.glu nn.functional.mse_loss
"""
MOVEMENT = """
    clone float int bool byte bfloat16 full full_like fill zeros zeros_like new_zeros ones ones_like new_ones new_full
    scalar_tensor arange view reshape squeeze unsqueeze permute transpose t expand slice select split split_with_sizes
    unbind flip cat stack constant_pad_nd slice_scatter select_scatter tril triu
"""
REDUCTIONS = """
    sum mean amax amin max min any all var var_mean std softmax log_softmax native_layer_norm nn.functional.rms_norm
    nn.functional.group_norm nn.functional.batch_norm nn.functional.max_pool2d
"""
PRODUCTS = "mm bmm addmm baddbmm nn.functional.conv1d nn.functional.conv2d nn.functional.scaled_dot_product_attention"
NAMES = f"{POINTWISE} {MOVEMENT} {REDUCTIONS} {PRODUCTS}".split()
DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.float32, torch.bool, torch.float64, torch.uint8, torch.float16
SAMPLES = 16
"""How many each operator gets, taken evenly from all that PyTorch has."""


@cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def with_special_values(x):
    x = x.clone()
    if x.is_floating_point() and x.numel() > 4:
        x.view(-1)[:5] = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0])
    return x


def variants(name, sample):
    """The sample as it is, not contiguous, with special values, and with a second operand of another type."""
    first, *others = sample.input, *sample.args
    yield first, *others
    yield (spread := sample.noncontiguous()).input, *spread.args
    if name not in PRODUCTS.split():  # Which of a product's NaNs and infinities survive depends on its order.
        yield tree_map_only(torch.Tensor, lambda x: with_special_values(x.contiguous()), first), *others
    if name in POINTWISE.split() and others and isinstance(others[0], torch.Tensor):
        yield first, others[0].to(torch.int32 if others[0].is_floating_point() else torch.float32), *others[1:]


def cases(name, count):
    """Each is a function, its arguments and its keywords, which eager mode accepts."""
    infos = [info for info in database() if info.name == name]
    assert infos
    found = []
    for position, (info, dtype) in zip(range(count), zip(cycle(infos), cycle(DTYPES)), strict=False):
        dtype = dtype if info.supports_dtype(dtype, "cpu") else torch.float32
        samples = list(info.sample_inputs("cpu", dtype)) if info.supports_dtype(dtype, "cpu") else []
        for sample in samples[position * len(samples) // count :][:1]:
            arguments = (options := list(variants(name, sample)))[position // 2 % len(options)]
            try:
                info.op(*tree_map_only(torch.Tensor, torch.clone, arguments), **sample.kwargs)
            except (RuntimeError, TypeError):
                continue
            if not sample.kwargs.get("dropout_p"):
                found.append((info.op, arguments, sample.kwargs))
    return found


def check(name, target, count=SAMPLES):
    torch.manual_seed(0)
    chosen = cases(name, count)
    inputs = [(arguments, keywords) for _, arguments, keywords in chosen]

    def run_all(*tensors):
        given = iter(tensors)
        filled = tree_map_only(torch.Tensor, lambda _: next(given), inputs)
        return [function(*arguments, **keywords) for (function, *_), (arguments, keywords) in zip(chosen, filled, strict=True)]

    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    copies = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x) if x.is_contiguous() else x for x in tensors]
    # Dynamo cannot follow the samples' wrappers, so it is given the operators that they call.
    traced = torch.fx.experimental.proxy_tensor.make_fx(run_all, pre_dispatch=True)(*(x.clone() for x in tensors))
    torch.compiler.reset()
    found = torch.compile(traced, backend="tilewright", options={"target": target}, fullgraph=True)(*copies)
    for case, ours, theirs in zip(chosen, found, run_all(*tensors), strict=True):
        for actual, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
            is_narrow = any(getattr(x, "dtype", None) in (torch.bfloat16, torch.float16) for x in (*case[1], expected))
            tolerance = (2e-2 if is_narrow else 2e-5) * expected.is_floating_point()
            scale = expected.double().nan_to_num(0, 0, 0).abs().max() if name in PRODUCTS.split() and expected.numel() else 1
            torch.testing.assert_close(
                actual, expected, rtol=tolerance, atol=tolerance * float(scale), equal_nan=True, msg=lambda text, case=case: f"{text}\n{case}"
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_operator_agrees_with_eager_mode_on_its_samples(name):
    check(name, "interpret")
    assert reports[-1].launches or name in "view reshape squeeze unsqueeze permute transpose t expand slice select split split_with_sizes unbind".split()
