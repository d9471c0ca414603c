"""The examples' and operators' programs, for the scripts that compile them all. It works with the first release too."""

import contextlib
import io
import runpy
import sys
from functools import partial
from unittest import mock

import ml_dtypes  # noqa: F401  (Gives NumPy its bfloat16.)
import numpy as np

import tilewright as tw
from tilewright import ops
from tilewright.ops import dispatch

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


def examples_in(tree):
    """Without the models, which are made of operators."""
    return [path for path in sorted((tree / "examples").glob("*.py")) if path.stem not in ("llama", "transformer")]


def example_programs(path):
    """Each `(prim_func, out_idx)` that an example makes, found by running it on the CPU."""
    made, make = [], tw.JITKernel.__init__

    def watched(kernel, *args, **options):
        make(kernel, *args, **options)
        made.append((kernel.prim_func, None if kernel.prim_func.outputs else kernel.out_idx))

    with mock.patch.object(tw.JITKernel, "__init__", watched), contextlib.redirect_stdout(io.StringIO()):
        sys.argv = [str(path)]
        runpy.run_path(str(path), run_name="__main__")
    return made


def operator_builds(call, target):
    """For each kernel that an operator chooses for a target, a function that traces and compiles it."""
    (name, dtype, shapes, options), builds = call, []
    with mock.patch.object(dispatch, "compiled", lambda *build: builds.append(build) or (lambda *_: None)):
        getattr(ops, name)(*(np.empty(shape, dtype) for shape in shapes), **options, target=target)
    return [partial(dispatch.compiled, *build) for build in builds]
