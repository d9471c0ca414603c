"""The Llama example against transformers, on tiny random models."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.slow  # Importing transformers alone takes many seconds.

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama.py"
PROMPT = [5, 17, 3, 60, 41, 8, 23, 9, 30]
STRETCHED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {"rope_parameters": STRETCHED | {"original_max_position_embeddings": 32}},
    "qwen2": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
}


def saved(kind, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 70, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = AutoConfig.for_model(
        kind, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, **sizes, **MODELS[kind]
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 8
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_float32_matches_transformers_in_chunks_and_token_by_token(kind, tmp_path):
    theirs, ours = saved(kind, tmp_path), runpy.run_path(str(EXAMPLE))["Llama"](str(tmp_path), bits=32)
    cache = ours.new_cache(len(PROMPT))
    cache[:] = np.nan
    found = [ours(PROMPT[start:stop], cache, start, every=True) for start, stop in ((0, 5), (5, 8), (8, 9))]
    np.testing.assert_allclose(np.concatenate(found), theirs(torch.tensor([PROMPT])).logits[0], atol=1e-4)
    with pytest.raises(ValueError, match="at position 9"):
        ours([1], cache, len(PROMPT))
    assert list(ours.generate(PROMPT, 6)) == theirs.generate(torch.tensor([PROMPT]), max_new_tokens=6)[0, -6:].tolist()


@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0.02), (8, 0.04), (4, 0.4)])
def test_narrow_weights_stay_near(bits, tolerance, tmp_path):
    right = saved("llama", tmp_path)(torch.tensor([PROMPT])).logits[0].numpy()
    ours = runpy.run_path(str(EXAMPLE))["Llama"](str(tmp_path), bits)
    found = ours(PROMPT, ours.new_cache(len(PROMPT)), 0, every=True)
    assert 0 < np.linalg.norm(found - right) < tolerance * np.linalg.norm(right)
