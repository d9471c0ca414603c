"""Tiny random models of well-known families, beside eager mode."""

import copy

import pytest
import torch
import transformers
from helpers import slow

from tilewright.torch.backend import reports

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = {"vocab_size": 50, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def text(batch=2, length=9):
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": torch.ones(batch, length).long().tril(5)}


def images():
    return {"pixel_values": torch.randn(4, 3, 16, 16)}


FAMILIES = {
    "llama": (text, {**SMALL, **TEXT, "num_key_value_heads": 1}),
    "bert": (text, {**SMALL, **TEXT}),
    "gpt2": (text, {**TEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}),
    "vit": (images, {**SMALL, "image_size": 16, "patch_size": 4}),
    "resnet": (images, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "convnext": (images, {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5}),
    "whisper": (
        lambda: {"input_features": torch.randn(2, 8, 20)},
        {
            **TEXT,
            "d_model": 24,
            "encoder_layers": 1,
            "decoder_layers": 1,
            "num_mel_bins": 8,
            "max_source_positions": 10,
        },
    ),
}


def tiny(family):
    make_inputs, settings = FAMILIES[family]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings))
    return (model.encoder if family == "whisper" else model).eval(), make_inputs()


def assert_near(found, expected, tolerance=1e-4):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def left_to_pytorch():
    return {fallback.operator for report in reports for fallback in report.fallbacks}


@pytest.mark.parametrize("family", ["llama", *map(slow, list(FAMILIES)[1:])])
@torch.no_grad()
def test_frozen_inference(family):
    model, inputs = tiny(family)
    compiled = torch.compile(model, backend="tilewright", options={"freeze": True}, fullgraph=True)
    assert_near(compiled(**inputs)[0], model(**inputs)[0])
    assert left_to_pytorch() <= {"embedding", "index", "cumsum"}
    assert reports[0].constants


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert", "resnet"])
def test_a_training_step(family):
    model, inputs = tiny(family)
    twin, gradient = copy.deepcopy(model.train()), torch.randn_like(model(**inputs)[0])
    twin.load_state_dict(model.state_dict())
    for run in (model, torch.compile(twin, backend="tilewright", fullgraph=True)):
        torch.manual_seed(1)  # Dropout draws the same numbers.
        run(**inputs)[0].backward(gradient)
    used = [pair for pair in zip(twin.parameters(), model.parameters(), strict=True) if pair[1].grad is not None]
    assert_near(*(torch.cat([weight.grad.flatten() for weight in side]) for side in zip(*used, strict=True)))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert [report.kind for report in reports] == ["forward", "backward"]


@pytest.mark.slow
@pytest.mark.parametrize("is_autocast", [False, True])
@torch.no_grad()
def test_bfloat16(is_autocast):
    model, inputs = tiny("gpt2")
    model = model if is_autocast else model.bfloat16()
    with torch.autocast("cpu", enabled=is_autocast):
        found = torch.compile(model, backend="tilewright", options={"freeze": True})(**inputs)[0]
        assert_near(found, model(**inputs)[0], 3e-2)


@pytest.mark.slow
@torch.no_grad()
def test_no_batch_size_or_length_compiles_again(monkeypatch):
    model, _ = tiny("llama")
    compiled = torch.compile(model, backend="tilewright", dynamic=True, options={"freeze": True})
    for batch, length in ((3, 19), (2, 5), (5, 300), (4, 2)):
        inputs = text(batch, length)
        assert_near(compiled(**inputs)[0], model(**inputs)[0])
        monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    assert len(reports) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "gpu"), [("resnet", "sim:sm_80"), ("llama", "sim:sm_90a"), ("convnext", "sim:gfx942")], indirect=["gpu"]
)
@torch.no_grad()
def test_the_same_graphs_run_on_gpus(family, gpu):
    model, inputs = tiny(family)
    compiled = torch.compile(model, backend="tilewright", options={"freeze": True, "target": gpu})
    assert_near(compiled(**inputs)[0], model(**inputs)[0])
