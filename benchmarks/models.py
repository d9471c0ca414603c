"""Whole models under `torch.compile(backend="tilewright")`, beside eager mode and Inductor.

    python benchmarks/models.py [--batch N] [--no-inductor] [--no-training] [--report] [MODEL ...]

Each first call is timed in a new process with empty caches. Everything else is timed in turns in one, with results
checked against eager mode's. The models come from Hugging Face, and Inductor needs a C++ compiler.
"""

import argparse
import ctypes
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import in_rounds

os.environ["TORCHINDUCTOR_FREEZING"] = "1"

import torch
import transformers


def text(length):
    return lambda batch: {"input_ids": torch.randint(1000, 20000, (batch, length))}


def images(batch):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def speech(batch):
    return {"input_features": torch.randn(batch, 80, 3000)}


MODELS = {
    "bert": ("AutoModel", "google-bert/bert-base-uncased", text(128)),
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2", text(256)),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224", images),
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50", images),
    "whisper": ("AutoModel", "openai/whisper-tiny", speech),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", text(256)),
}
OPTIONS = {"tilewright": {"freeze": True}, "inductor": None}


def load(name, batch):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind, path, make_inputs = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(path, dtype=torch.float32)
    model.config.use_cache = False
    for weight in model.parameters():  # Out of the mapped file, whose pages would count as a call's memory.
        weight.data = weight.data.clone()
    return model.encoder if name == "whisper" else model, make_inputs(batch)


def first_call(name, batch, backend):
    model, inputs = load(name, batch)
    start = time.perf_counter()
    with torch.no_grad():
        torch.compile(model, backend=backend, options=OPTIONS[backend])(**inputs)
    print(time.perf_counter() - start)


def peak_growth(call):
    """The bytes by which the resident size rises during a call."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def compare(model, calls, tolerance):
    """The seconds of each call, and the second one's peak memory over the first's, weights included."""
    expected = calls[0]()
    for call in calls[1:]:
        assert (found := error(call(), expected)) < tolerance, found
    weights = sum(weight.nbytes for weight in model.parameters())
    eager, ours = (weights + peak_growth(call) for call in calls[:2])
    return in_rounds(calls, rounds=5, slice_seconds=0.5, pause=False), ours / eager


def inference(model, inputs, backends):
    versions = [model, *(torch.compile(model, backend=name, options=OPTIONS[name]) for name in backends)]
    with torch.no_grad():
        return compare(model.eval(), [lambda run=run: run(**inputs)[0] for run in versions], 1e-4)


def training(model, inputs):
    """Both passes, with dropout. A step gives a sample of the gradients."""
    result = model.train()(**inputs)[0]
    result.sum().backward()
    target, used = torch.randn_like(result), [weight for weight in model.parameters() if weight.grad is not None]
    model.zero_grad()

    def step(run):
        torch.manual_seed(1)
        torch.nn.functional.mse_loss(run(**inputs)[0], target).backward()
        sample = torch.cat([weight.grad.flatten()[:256] for weight in used])
        model.zero_grad()
        return sample

    versions = model, torch.compile(model, backend="tilewright")
    return compare(model, [lambda run=run: step(run) for run in versions], 5e-2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--batch", type=int, default=1)
    for part in ("inductor", "first-call", "inference", "training"):
        parser.add_argument(f"--{part}", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--report", action="store_true", help="print what was fused")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return first_call(args.models[0], args.batch, args.child)

    from tilewright.torch.backend import reports

    backends, columns = list(OPTIONS)[: 1 + args.inductor], {}

    def show(label, ratio, detail=""):
        columns.setdefault(label, []).append(ratio)
        print(f"  {label}: {ratio:.2f} {detail}", flush=True)

    for name in args.models:
        print(name)
        with tempfile.TemporaryDirectory() as caches:
            if args.first_call:
                os.environ["TILEWRIGHT_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = caches
                command = [sys.executable, __file__, name, f"--batch={args.batch}", "--child"]
                seconds = [float(subprocess.check_output([*command, backend])) for backend in backends]
                show("first call, speed over Inductor's", seconds[-1] / seconds[0], f"({seconds[0]:.1f} s)")
            model, inputs = load(name, args.batch)
            if args.inference:
                (eager, ours, *inductor), memory = inference(model, inputs, backends)
                show("inference, speed over eager", eager / ours, f"({ours * 1e3:.0f} ms)")
                for theirs in inductor:
                    show("inference, speed over Inductor's", theirs / ours)
                show("inference, peak memory over eager's", memory)
            if args.training:
                (eager, ours), memory = training(model, inputs)
                show("training, speed over eager", eager / ours, f"({ours * 1e3:.0f} ms)")
                show("training, peak memory over eager's", memory)
        if args.report:
            print(*reports, sep="\n")
        reports.clear()
        torch.compiler.reset()
    print("geometric means")
    for label, ratios in columns.items():
        print(f"  {label}: {statistics.geometric_mean(ratios):.2f}")
    return None


if __name__ == "__main__":
    main()
