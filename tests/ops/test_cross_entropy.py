import numpy as np
import pytest
import torch
from helpers import assert_near, assert_same, exact, noise, on_each_kind_of_target

import tilewright as tw
from tilewright import ops
from tilewright.ops import dispatch


def labels_for(logits, ignore_index=-100, dtype="int64"):
    labels = np.random.default_rng(0).integers(0, logits.shape[-1], logits.shape[:-1]).astype(dtype)
    labels.reshape(-1)[1::3] = ignore_index
    return labels


def check(logits, labels, target=None, **options):
    leaf = exact(logits).requires_grad_()
    rows = leaf.reshape(-1, logits.shape[-1]), torch.from_numpy(labels).long().reshape(-1)
    expected = torch.nn.functional.cross_entropy(*rows, **options)
    expected = expected.reshape(labels.shape) if options.get("reduction") == "none" else expected
    dloss = np.asarray(noise(expected.shape, seed=1))
    expected.backward(exact(dloss))
    assert_near(ops.cross_entropy(logits, labels, **options, target=target), expected.detach().numpy())
    found = ops.cross_entropy_backward(dloss, logits, labels, **options, target=target)
    assert_near(found, leaf.grad.numpy(), logits.dtype.name)


@on_each_kind_of_target("cpu")
def test_on_each_target(target):
    logits = noise((2, 9, 100), "bfloat16")
    check(logits, labels_for(logits), target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "reduction", "target"),
    [
        ((2500, 3), "sum", "cpu"),
        ((2, 3, 50_257), "none", "cpu"),
        ((151_936,), "mean", "cpu"),
        ((3, 5), "none", "interpret"),
    ],
    indirect=["target"],
)
def test_reductions_large_vocabularies_and_large_logits(shape, reduction, target):
    logits = noise(shape) * 3 + 1e6
    logits[..., 2] = -np.inf
    check(logits, labels_for(logits, 2, "int32"), target, ignore_index=2, reduction=reduction)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 4])
def test_the_mean_of_nothing_is_pytorchs(rows):
    check(noise((rows, 5)), np.full(rows, -100))


@pytest.mark.slow
def test_a_label_that_is_no_class_gives_nan_and_an_ignored_row_may_hold_anything():
    logits, labels = np.zeros((5, 4), "float32"), np.array([4, -1, 1 << 32, -100, 3])
    logits[3] = np.nan
    assert_near(ops.cross_entropy(logits, labels, reduction="none"), np.array([*[np.nan] * 3, 0, np.log(4)]))
    expected = np.float32([*[[np.nan] * 4] * 3, [0] * 4, [0.25, 0.25, 0.25, -0.75]])
    assert_same(ops.cross_entropy_backward(None, logits, labels, reduction="none"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(7, 100), (1, 70_000)])
def test_the_gradient_overwrites_the_logits_with_no_copy(monkeypatch, shape):
    logits = noise(shape)
    expected = ops.cross_entropy_backward(None, logits, labels := labels_for(logits))
    monkeypatch.setattr(dispatch, "_naming", lambda *_: pytest.fail("it was copied"))
    assert_same(ops.cross_entropy_backward(None, logits, labels, out=logits), expected)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.int32([0, 1, 2]), {}, "`labels` is 3, and should be 2"),
        (np.float32([0, 1]), {}, "`labels` is float32"),
        (np.int32([0, 1]), {"reduction": "max"}, "`reduction` is one of"),
        (np.int32([0, 1]), {"ignore_index": None}, "`ignore_index`: expected an integer"),
    ],
)
def test_bad_arguments(labels, options, message):
    with pytest.raises(tw.ArgumentError, match=f"cross_entropy: {message}"):
        ops.cross_entropy(noise((2, 3)), labels, **options)
