"""`tilewright run`, as a user meets it."""

import os
import subprocess
import sys
import textwrap

import pytest

NOTICE = "tilewright: CUDA and HIP devices and targets are redirected to the CPU"

DOUBLE = """
import numpy as np
import tilelang
import tilelang.language as T

@T.prim_func
def double(X: T.Tensor((4,)), Y: T.Tensor((4,))):
    with T.Kernel(1):
        for i in T.Parallel(4):
            Y[i] = X[i] * 2

def target_of(target):
    kernel = tilelang.compile(double, -1, target=target)
    assert kernel(np.ones(4, np.float32)).tolist() == [2] * 4
    return kernel.explain().to_dict()["target"].partition(":")[0]
"""


@pytest.fixture
def command(tmp_path):
    def run(source, *words):
        (tmp_path / "folder").mkdir(exist_ok=True)
        (tmp_path / "folder" / "script.py").write_text(textwrap.dedent(source))
        line = [sys.executable, "-m", "tilewright", "run", *(words or ["folder/script.py"])]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    return run


def test_a_script_keeps_its_arguments_name_siblings_and_exit_code(command, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "sibling.py").write_text("answer = 42")
    source = """
        import atexit, sys
        import sibling, tilelang
        atexit.register(lambda: print(sys.modules["__main__"].sibling.answer))
        print(__name__, sys.argv, "torch" in sys.modules)
        sys.exit(3)
    """
    done = command(source, "folder/script.py", "--target", "x", "-h", "--", "-m")
    assert done.stdout == "__main__ ['folder/script.py', '--target', 'x', '-h', '--', '-m'] False\n42\n"
    assert (done.returncode, done.stderr) == (3, "")


def test_a_traceback_starts_in_the_script(command):
    done = command("1 / 0")
    assert done.returncode == 1 and done.stderr.count("File ") == 1 and "ZeroDivisionError" in done.stderr


def test_a_module_runs_too(command):
    done = command("import sys, tilelang; print(__name__, sys.argv[1:])", "-m", "folder.script", "-q")
    assert done.stdout == "__main__ ['-q']\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "no file 'absent.py'"),
        (["--target", "tpu", "folder/script.py"], "'tpu' is not available"),
        (["--gpu", "v100", "folder/script.py"], "The GPUs are h100, a100, b200, mi300x"),
    ],
)
def test_bad_command_lines_are_explained(command, words, message):
    done = command("print('ran')", *words)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_gpu_targets_go_to_the_cpu_with_one_notice(command):
    targets = ["cuda", "hip", "cuda -arch=sm_90a", {"kind": "hip", "mcpu": "gfx942"}, "interpret"]
    done = command(DOUBLE + f"print(*map(target_of, {targets}))")
    assert (done.stdout, done.stderr) == ("cpu cpu cpu cpu interpret\n", NOTICE + "\n")


def test_a_target_overrides_every_kernels(command):
    done = command(DOUBLE + "print(*map(target_of, ['cuda', 'cpu', None]))", "--target=interpret", "folder/script.py")
    assert done.stdout == "interpret interpret interpret\n", done.stderr


def test_spawned_processes_are_redirected_too(command):
    source = """
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(target_of, ["cuda"]).get(timeout=60))
"""
    done = command(DOUBLE + source, "--target", "interpret", "folder/script.py")
    assert done.stdout == "interpret\n", done.stderr


def test_any_python_that_is_started_is_redirected_and_keeps_its_own_startup(command, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("is_the_users = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    source = """
import sitecustomize, subprocess, sys
from tilewright.compat.device import imitated_gpu

if sys.argv[1:]:
    print(target_of("cuda"), imitated_gpu().name, sitecustomize.is_the_users)
else:
    subprocess.run([sys.executable, __file__, "child"])
"""
    done = command(DOUBLE.replace("target=target", "") + source, "--target=interpret", "--gpu=b200", "folder/script.py")
    assert (done.stdout, done.stderr) == ("interpret NVIDIA B200 True\n", "")


@pytest.mark.slow
def test_a_gpu_script_checks_tunes_and_times_itself(command):
    source = """
        import itertools
        import torch
        import tilelang
        import tilelang.language as T
        from tilelang.autotuner import *
        from tilelang.profiler import do_bench
        from tilelang.utils.tensor import torch_assert_close

        def get_configs():
            return [dict(block=b, stages=s) for b, s in itertools.product([32, 64], [2])]

        @autotune(configs=get_configs(), warmup=1, rep=1, ref_prog=lambda a, b: a.mm(b))
        @tilelang.jit(out_idx=[-1], target="cuda", pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        def matmul(n, block=None, stages=None):
            square = T.Tensor((n, n), "float16")

            @T.prim_func
            def main(A: square, B: square, C: square):
                with T.Kernel(n // block, n // block, threads=128) as (bx, by):
                    a, b = T.alloc_shared((block, 32), "float16"), T.alloc_shared((32, block), "float16")
                    acc = T.alloc_fragment((block, block), "float")
                    T.clear(acc)
                    for k in T.Pipelined(n // 32, num_stages=stages):
                        T.copy(A[by * block, k * 32], a)
                        T.copy(B[k * 32, bx * block], b)
                        T.gemm(a, b, acc)
                    T.copy(acc, C[by * block, bx * block])

            return main

        @tilelang.jit(out_idx=0)
        def count(n):
            @T.prim_func
            def main(Out: T.Tensor((n,), "int32")):
                with T.Kernel(n) as b:
                    Out[b] = b

            return main

        kernel = matmul(128)
        a, b = torch.randn(128, 128, device="cuda").half(), torch.randn(128, 128).cuda().half()
        torch_assert_close(kernel(a, b), a @ b)
        kernel.get_profiler(tilelang.TensorSupplyType.Normal).assert_allclose(lambda a, b: a @ b)
        assert do_bench(lambda: kernel(a, b), _n_repeat=10**9) > 0
        assert torch.equal(count(3)(), torch.arange(3, dtype=torch.int32, device="cuda"))
        print(kernel.config in get_configs())
    """
    done = command(source)
    assert (done.stdout, done.stderr) == ("True\n", NOTICE + "\n")


@pytest.mark.slow
def test_a_test_file_runs_itself(command):
    source = """
        import tilelang.testing

        @tilelang.testing.requires_cuda
        @tilelang.testing.requires_cuda_compute_version_ge(8, 0)
        def test_portable():
            assert False

        @tilelang.testing.requires_cuda_compute_version(10, 0)
        def test_blackwell():
            pass

        @tilelang.testing.requires_rocm
        def test_amd():
            pass

        if __name__ == "__main__":
            tilelang.testing.main()
    """
    done = command(source)
    assert done.returncode == 1 and "1 failed, 2 skipped" in done.stdout, done.stdout + done.stderr


def in_a_process(*cases, options=(), marks=pytest.mark.slow):
    return pytest.param(options, cases, marks=marks, id=" ".join([*cases, *options]))


@pytest.mark.parametrize(
    ("options", "cases"),
    [
        in_a_process("surface", "gpu", marks=()),
        in_a_process("alias", "member", "scalar"),
        in_a_process("torch", "device"),
        *(in_a_process("gpu", options=["--gpu", gpu]) for gpu in ("a100", "b200", "mi300x")),
        in_a_process("gpu", options=["--target", "sim:gfx942"]),
    ],
)
def test_the_cases_that_need_a_process_of_their_own(request, options, cases):
    files = [request.path.with_name(f"{name}_cases.py") for name in cases]
    line = [sys.executable, "-m", "tilewright", "run", *options, "-m", "pytest", "-q", "--noconftest", *files]
    done = subprocess.run(line, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
