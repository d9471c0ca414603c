"""Tiny random models, each against its own eager attention."""

import copy

import pytest
import torch

import tilewright as tw
import tilewright.torch as twt
from tilewright.torch import hugging_face

pytestmark = pytest.mark.slow

COMMON = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.5}
DECODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GROUPED = DECODER | {"num_key_value_heads": 1, "head_dim": 8}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
MODELS = {
    "llama": ("CausalLM", GROUPED),
    "mistral": ("CausalLM", GROUPED | {"sliding_window": 3}),
    "gemma2": ("CausalLM", GROUPED | {"sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
    "gpt2": ("CausalLM", {"n_embd": 16, "n_layer": 2, "n_head": 1, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_oss": ("CausalLM", GROUPED | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "bloom": ("CausalLM", {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "bert": ("MaskedLM", DECODER),
    "bart": ("Seq2SeqLM", BART | {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "init_std": 0.5}),
    "t5": ("Seq2SeqLM", {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}),
}
TOKENS = torch.arange(3, 17).reshape(2, 7)
PADDING = torch.tensor([[1] * 7, [0, 0] + [1] * 5])


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The keywords of each call that reached our attention."""
    monkeypatch.setenv("TILEWRIGHT_TARGET", "interpret")
    seen = []
    monkeypatch.setattr(hugging_face, "attention", lambda *qkv, **k: seen.append(k) or twt.attention(*qkv, **k))
    return seen


def pair(name, **changes):
    import transformers

    task, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **COMMON | sizes | changes)
    for implementation in (twt.register_with_transformers(), "eager"):
        torch.manual_seed(0)
        auto = getattr(transformers, f"AutoModelFor{task}")
        yield auto.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2", "gpt_oss", "bloom"])
@torch.no_grad()
def test_a_decoder_takes_a_prompt_a_second_chunk_and_a_token(calls, name):
    def logits(model, padding):
        cache, parts = None, []
        for start, end in ((0, 4), (4, 6), (6, 7)):
            output = model(TOKENS[:, start:end], attention_mask=padding[:, :end], past_key_values=cache, use_cache=True)
            cache, parts = output.past_key_values, [*parts, output.logits]
        return torch.cat(parts, 1)

    models = list(pair(name))
    for padding in (torch.ones_like(PADDING), PADDING):
        found, expected = (logits(model, padding) for model in models)
        assert found.isfinite().all()
        assert_close(found[padding == 1], expected[padding == 1])
    assert len(calls) == (
        0 if name in ("gpt_oss", "bloom") else 6 * models[0].config.num_hidden_layers
    )  # Sinks; attention of its own.
    assert name != "llama" or (calls[0]["causal"] and calls[0]["mask"] is None)


@torch.no_grad()
def test_a_static_cache_and_packed_sequences():
    import transformers

    def logits(model):
        cache = transformers.StaticCache(model.config, max_cache_len=9)
        parts = [model(part, past_key_values=cache).logits for part in TOKENS.split([4, 2, 1], 1)]
        return *parts, model(TOKENS, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), use_cache=False).logits

    assert_close(*map(logits, pair("llama")))


@pytest.mark.parametrize("name", ["bert", "bart", "t5"])
@torch.no_grad()
def test_encoders_and_cross_attention(calls, name):
    ours, theirs = pair(name)
    targets = {} if name == "bert" else {"decoder_input_ids": TOKENS[:, :3]}
    for padding in (None, PADDING.flip(1)):
        assert_close(*(model(TOKENS, attention_mask=padding, **targets).logits for model in (ours, theirs)))
    assert len(calls) == (2 if name == "bert" else 6)


@pytest.mark.parametrize(
    ("name", "changes", "count"),
    [
        ("llama", {}, 1),
        ("gemma2", {}, 1),
        ("llama", {"attention_dropout": 0.5}, 0),
        ("t5", {"dropout_rate": 0.0}, None),
    ],
)
def test_training(calls, name, changes, count):
    def gradients(model):
        torch.manual_seed(1)
        targets = {"decoder_input_ids": TOKENS} if name == "t5" else {}
        model.train()(TOKENS, attention_mask=PADDING.flip(1), labels=TOKENS, **targets).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_close(*map(gradients, pair(name, **changes)))
    assert count in (None, len(calls))


@torch.no_grad()
def test_the_weights_come_from_the_models_own_attention():
    found, expected = (model(TOKENS, output_attentions=True).attentions for model in pair("llama"))
    assert len(found) == 1
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_model_compiles_whole(monkeypatch, name):
    monkeypatch.setattr(hugging_face, "attention", twt.attention)
    ours, theirs = pair(name)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_close(*(model(TOKENS, attention_mask=PADDING.flip(1)).logits for model in (compiled, theirs)))


@pytest.mark.parametrize(("keywords", "lacking"), [({"dropout": 0.1}, "dropout"), ({"indices": TOKENS}, "`indices`")])
def test_what_cannot_be_handed_back_is_refused(keywords, lacking):
    import transformers

    attend, q = transformers.AttentionInterface()[twt.register_with_transformers()], torch.ones(1, 1, 2, 8)
    with pytest.raises(tw.ArgumentError, match=f"Identity needs {lacking}, which"):
        attend(torch.nn.Identity(), q, q, q, None, **keywords)
