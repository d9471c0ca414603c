"""examples/llama.py against llama.cpp, at equal bits: speed, error and memory.

pip install ".[llm]" llama-cpp-python  # pip builds that for this processor.
python benchmarks/serving.py [model]
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np

from tilewright.runtime.cpu.threads import thread_count

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from llama import Checkpoint, Llama, folder_of

PROMPT, DECODED, ROUNDS = 512, 64, 5
GGUF_TYPES = {16: "BF16", 8: "Q8_0", 4: "Q4_0"}


def write_gguf(path, name, model, bits):
    """The vocabulary's matrices have at least 8 bits, as in the example and as llama.cpp's own tool leaves them."""
    config, checkpoint, writer = model.config, Checkpoint(folder_of(name)), gguf.GGUFWriter(path, "llama")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    writer.add_block_count(len(model.layers))
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_layer_norm_rms_eps(model.eps)
    writer.add_rope_freq_base(model.frequencies[1] ** (-model.dim / 2))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for theirs in checkpoint.files:
        values, label = checkpoint.joined(theirs).astype(np.float32), names.get_name(theirs, try_suffixes=[".weight"])
        if "q_proj" in theirs or "k_proj" in theirs:  # llama.cpp rotates neighbours, and not a head's two halves.
            values = values.reshape(-1, 2, model.dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = "F32" if values.ndim == 1 else GGUF_TYPES[bits if "layers" in theirs else max(bits, 8)]
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(label, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """Called as the example's model is. It has a cache of its own."""

    def __init__(self, path):
        import llama_cpp as api

        self.api, self.silence = api, api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.silence, None)
        model = api.llama_model_load_from_file(os.fsencode(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = PROMPT + DECODED, thread_count(), thread_count()
        self.context, self.batch = api.llama_init_from_model(model, options), api.llama_batch_init(PROMPT, 0, 1)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def __call__(self, tokens, start, *, every=False):
        api, batch = self.api, self.batch
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, start, -1)
        batch.n_tokens = len(tokens)
        for n, token in enumerate(tokens):
            batch.token[n], batch.pos[n], batch.n_seq_id[n], batch.seq_id[n][0] = token, start + n, 1, 0
            batch.logits[n] = every or n == len(tokens) - 1
        assert api.llama_decode(self.context, batch) == 0
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), (len(tokens) if every else 1, self.vocabulary))


def with_cache(model):
    cache = model.new_cache(PROMPT + DECODED)
    return lambda tokens, start, **options: model(tokens, cache, start, **options)


def speeds(step, tokens):
    """Tokens a second, in the prompt and after it."""
    start = time.perf_counter()
    step(tokens[:PROMPT], 0)
    between = time.perf_counter()
    for position in range(PROMPT, PROMPT + DECODED):
        step(tokens[position : position + 1], position)
    return PROMPT / (between - start), DECODED / (time.perf_counter() - between)


def log_probabilities(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def growth(name, bits, tokens):
    """In a new process, whose kernels are in the disk cache: once loaded, with the cache full, and after a prompt."""
    before, model = resident_bytes(), Llama(name, bits)
    (cache := model.new_cache(PROMPT + DECODED)).fill(0)
    model(tokens[:1], cache, 0)
    loaded = resident_bytes() - before
    model(tokens[:PROMPT], cache, 0)
    return loaded, resident_bytes() - before


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(topics["execmodel"])["input_ids"][: PROMPT + DECODED]
    with torch.no_grad():
        right = (
            AutoModelForCausalLM.from_pretrained(name, dtype="float32")(torch.tensor([tokens[:PROMPT]]))
            .logits[0]
            .numpy()
        )
    error = abs(with_cache(Llama(name, 32))(tokens[:PROMPT], 0, every=True) - right).max()
    assert error < 1e-2
    right = log_probabilities(right)

    def quality(logits):
        found = log_probabilities(logits)
        perplexity = np.exp(-found[np.arange(PROMPT), tokens[1 : PROMPT + 1]].mean())
        return f"{perplexity:.2f} | {(np.exp(right) * (right - found)).sum(-1).mean():.4f}"

    print(f"In float32 the logits are within {error:.0e} of transformers'. Its perplexity and KL: {quality(right)}\n")
    print("| Bits | Side | Prefill | Decode | Perplexity | KL divergence | Memory over weights and cache |")
    print("|---" * 7 + "|")
    for bits, kind in GGUF_TYPES.items():
        model = Llama(name, bits)
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(path := Path(folder, "model.gguf"), name, model, bits)
            sides, needed = (with_cache(model), LlamaCpp(path)), path.stat().st_size
        rounds = [list(map(partial(speeds, tokens=tokens), sides)) for _ in range(1 + ROUNDS)][1:]
        needed += model.new_cache(PROMPT + DECODED).nbytes
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            memory = "; ".join(f"{size / needed:.2f}" for size in pool.submit(growth, name, bits, tokens).result())
        for label, step, found, share in zip(
            ("Tilewright", f"llama.cpp, {kind}"), sides, zip(*rounds, strict=True), (memory, ""), strict=True
        ):
            prefill, decode = map(statistics.median, zip(*found, strict=True))
            errors = quality(step(tokens[:PROMPT], 0, every=True))
            print(f"| {bits} | {label} | {prefill:.0f} | {decode:.0f} | {errors} | {share} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
