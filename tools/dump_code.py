"""Writes the generated code of the examples and operators, for every target, to compare before and after a change.

python tools/dump_code.py before
python tools/dump_code.py after && diff -r before after
"""

import argparse
import contextlib
import io
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import ml_dtypes  # noqa: F401  (Gives NumPy its bfloat16.)
import numpy as np
from tqdm import tqdm

import tilewright as tw
from tilewright import ops
from tilewright.jit import kernel
from tilewright.ops import dispatch

EXAMPLES = Path(__file__).parent.parent / "examples"
TARGETS = ["cpu:avx2", "cpu:avx512", "cpu:neon", "cuda:sm_80", "cuda:sm_90a", "hip:gfx942", "hip:gfx950"]

HEADS = (2, 4, 512, 64)
CALLS = [
    ("matmul", "float16", [(1024, 512), (512, 768)], {"activation": "gelu"}),
    ("matmul", "float32", [(1000, 333), (333, 77)], {}),
    ("matmul", "bfloat16", [(4, 1024), (1024, 1024)], {}),
    ("matmul", "int8", [(512, 512), (512, 512)], {}),
    ("conv2d", "float16", [(1, 28, 28, 64), (3, 3, 64, 128)], {"padding": 1}),
    ("attention", "float16", [HEADS] * 3, {"causal": True}),
    ("attention_backward", "bfloat16", [HEADS] * 4, {}),
    ("layer_norm", "float16", [(512, 768), (768,), (768,)], {}),
    ("layer_norm_backward", "float32", [(512, 768), (512, 768), (768,)], {}),
    ("rms_norm", "bfloat16", [(8, 50_000), (50_000,)], {}),
    ("softmax", "float32", [(512, 1000)], {}),
    ("fft", "complex64", [(16, 1024)], {}),
    ("add", "float32", [(512, 512), (512,)], {}),
    ("transpose", "float16", [(512, 300)], {}),
    ("moe", "float16", [(64, 128), (128, 8), (8, 128, 256), (8, 256, 128)], {}),
]


def example_code(path, targets):
    """An example runs on the CPU, which shows the programs that it makes."""
    made = []
    with mock.patch.object(kernel, "kernel_watchers", [made.append]), contextlib.redirect_stdout(io.StringIO()):
        sys.argv = [str(path)]
        runpy.run_path(str(path), run_name="__main__")
    for number, found in enumerate(made):
        out_idx = None if found.prim_func.outputs else found.out_idx
        for target in targets:
            yield target, f"{path.stem}.{number}", partial(tw.compile, found.prim_func, out_idx, target=target)


def operator_code(call, targets):
    """An operator chooses its program for the target, which is compiled and not run."""
    name, dtype, shapes, options = call
    for target in targets:
        builds = []
        with mock.patch.object(dispatch, "compiled", lambda *build, to=builds: to.append(build) or (lambda *_: None)):
            getattr(ops, name)(*(np.empty(shape, dtype) for shape in shapes), **options, target=target)
        for number, build in enumerate(builds):
            yield target, f"ops.{name}.{dtype}.{number}", partial(dispatch.compiled, *build)


def dump(folder, targets, source):
    tw.disable_cache()
    for target, name, compile_it in (example_code if isinstance(source, Path) else operator_code)(source, targets):
        try:
            text = compile_it().get_kernel_source()
        except tw.CompileError as error:
            text = f"{error.problem}\n"
        (path := folder / target.replace(":", "-") / f"{name}.s").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    options = parser.parse_args()
    # The transformer is made of operators.
    sources = [*(path for path in sorted(EXAMPLES.glob("*.py")) if path.stem != "transformer"), *CALLS]
    with ProcessPoolExecutor() as pool:
        list(tqdm(pool.map(partial(dump, options.folder, options.targets), sources), total=len(sources), disable=None))


if __name__ == "__main__":
    main()
