"""Generates text with a model of the Llama family, on the operators, with weights of 16, 8 or 4 bits.

pip install transformers
python examples/llama.py HuggingFaceTB/SmolLM2-135M-Instruct "What is a compiler?" --bits 4
"""

import argparse
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

from tilewright import ops

FAMILY = "llama", "mistral", "qwen2"
CHUNK = 512  # The most tokens of a prompt that go through at once, which bounds the activations' memory.


def folder_of(name):
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


class Checkpoint:
    """Reads one tensor at a time, so that no more than that is ever in memory unpacked."""

    def __init__(self, folder):
        self.files = {}
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "numpy") as file:
                self.files |= dict.fromkeys(file.keys(), path)
        if not self.files:
            raise ValueError(f"{folder} has no weights in .safetensors files")

    def joined(self, *names):
        """End to end along their first axis, or None if the model lacks them."""
        return np.concatenate(list(map(self._read, names))) if names[0] in self.files else None

    def _read(self, name):
        with safe_open(self.files[name], "numpy") as file:
            return file.get_tensor(name)


def inverse_frequencies(config, dim):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = rope.get("rope_theta", config.get("rope_theta", 10000.0)) ** -(np.arange(0, dim, 2) / dim)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return plain / rope["factor"]
        case "llama3":  # Slow pairs are stretched, fast ones are not, and those between are a blend.
            turns = plain * rope["original_max_position_embeddings"] / math.tau
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            return plain * (kept + (1 - kept) / rope["factor"])
        case other:
            raise ValueError(f"this example has no RoPE of the type {other!r}")


class Llama:
    """`bits` is 32, 16, 8 or 4 for each weight. Activations and the cache are float32."""

    def __init__(self, name, bits=16):
        folder = folder_of(name)
        config = self.config = json.loads((folder / "config.json").read_bytes())
        if config["model_type"] not in FAMILY or config.get("use_sliding_window") or config["hidden_act"] != "silu":
            raise ValueError(f"{name} is not a plain model of the types {', '.join(FAMILY)}")
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.window = config.get("sliding_window") if config["model_type"] == "mistral" else None
        self.eps, self.frequencies = config["rms_norm_eps"], inverse_frequencies(config, self.dim)
        checkpoint = Checkpoint(folder)

        def vector(*names):
            found = checkpoint.joined(*names)
            return found if found is None else found.astype(np.float32)

        def packed(*names, bits=bits):
            matrix = checkpoint.joined(*names).T
            if bits == 32:
                return ops.pack(matrix.astype(np.float32))
            if bits == 16:
                return ops.pack(matrix.astype(ml_dtypes.bfloat16), compute="bfloat16")
            return ops.pack(matrix, bits, compute="int8")

        def linear(prefix, *names):
            """Projections of one input are one matrix."""
            weight = packed(*(f"{prefix}{name}_proj.weight" for name in names))
            bias = vector(*(f"{prefix}{name}_proj.bias" for name in names))
            return lambda x: ops.matmul(x, weight, bias=bias)

        # The vocabulary's matrices lose the most to quantisation, so they keep 8 bits.
        self.embedding = self.head = packed("model.embed_tokens.weight", bits=max(bits, 8))
        if not config.get("tie_word_embeddings"):
            self.head = packed("lm_head.weight", bits=max(bits, 8))
        self.norm = vector("model.norm.weight")
        self.layers = [
            (
                vector(f"{layer}input_layernorm.weight"),
                linear(f"{layer}self_attn.", "q", "k", "v"),
                linear(f"{layer}self_attn.", "o"),
                vector(f"{layer}post_attention_layernorm.weight"),
                linear(f"{layer}mlp.", "gate", "up"),
                linear(f"{layer}mlp.", "down"),
            )
            for layer in (f"model.layers.{number}." for number in range(config["num_hidden_layers"]))
        ]

    def new_cache(self, capacity):
        """For each layer, the keys' heads and then the values'."""
        return np.empty((len(self.layers), 1, 2 * self.kv_heads, capacity, self.dim), np.float32)

    def __call__(self, tokens, cache, start, *, every=False):
        """The logits after the last of these tokens, or after every one. The first has the position `start`."""
        count, heads, kv_heads = len(tokens), self.heads, self.kv_heads
        if not 0 <= start < start + count <= cache.shape[3]:
            raise ValueError(f"expected 1 to {cache.shape[3] - start} tokens at position {start}, and got {count}")
        x = np.ascontiguousarray(self.embedding.unpack(tokens).T)
        mixed = np.empty((count, heads * self.dim), np.float32)
        by_head = mixed.reshape(1, count, heads, self.dim).swapaxes(1, 2)
        for layer, kept in zip(self.layers, cache, strict=True):
            first_norm, project, join, second_norm, widen, narrow = layer
            qkv = project(ops.rms_norm(x, first_norm, self.eps)).reshape(1, count, -1, self.dim).swapaxes(1, 2)
            rotated = qkv[:, : heads + kv_heads]
            ops.rope(rotated, offset=start, inv_freq=self.frequencies, out=rotated)
            kept[:, :, start : start + count] = qkv[:, heads:]
            q, k, v = qkv[:, :heads], kept[:, :kv_heads], kept[:, kv_heads:]
            if layer is self.layers[-1] and not every:  # The earlier tokens have left all that they need in the cache.
                x, q, mixed, by_head, start = x[-1:], q[:, :, -1:], mixed[-1:], by_head[:, :, -1:], start + count - 1
            ops.attention(q, k, v, causal=True, query_offset=start, window=self.window, out=by_head)
            x += join(mixed)
            x += narrow(ops.gated_activation(widen(ops.rms_norm(x, second_norm, self.eps))))
        return ops.matmul(ops.rms_norm(x if every else x[0], self.norm, self.eps), self.head)

    def generate(self, prompt, most, *, temperature=0.0, top_p=None, seed=None):
        """Gives up to `most` tokens that follow the prompt's."""
        cache = self.new_cache(len(prompt) + most)
        for start in range(0, max(len(prompt), 1), CHUNK):
            logits = self(prompt[start : start + CHUNK], cache, start)
        for position in range(len(prompt), len(prompt) + most):
            token = int(ops.sample(logits, temperature=temperature, top_p=top_p, seed=seed, offset=position))
            if token in np.ravel(self.config.get("eos_token_id")):
                return
            yield token
            logits = self([token], cache, position)


def main():
    from transformers import AutoTokenizer, TextStreamer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="its name on Hugging Face, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--bits", type=int, choices=(32, 16, 8, 4), default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float)
    options = parser.parse_args()
    model, tokenizer = Llama(options.model, options.bits), AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template:
        encoded = tokenizer.apply_chat_template(
            [{"role": "user", "content": options.prompt}], add_generation_prompt=True, return_dict=True
        )
    else:
        encoded = tokenizer(options.prompt)
    streamer = TextStreamer(tokenizer)
    for token in model.generate(
        encoded["input_ids"], options.tokens, temperature=options.temperature, top_p=options.top_p
    ):
        streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
