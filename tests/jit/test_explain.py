"""What `explain()` says, in its two forms, and the dump of the IR."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from programs import add, matmul
from scheduled import said

import tilewright as tw
import tilewright.language as T


def launches(func):
    return tw.compile(func, target="cpu").explain().to_dict()["launches"]


def work(launch):
    return [launch[name] for name in ("blocks", "flops", "bytes_read", "bytes_written")]


def test_a_product_is_explained_line_by_line():
    report = tw.compile(matmul(64, 96, 640), target="cpu").explain()
    found = json.loads(json.dumps(report.to_dict()))
    assert list(found) == ["kernel", "target", "launches", "remarks", "warnings"] and not found["warnings"]
    (launch,) = found["launches"]
    assert work(launch) == [6, 2 * 64 * 96 * 640, 6 * 2 * 32 * 640 * 4, 64 * 96 * 4]
    assert launch["pipeline_fills_per_block"] == 1 and launch["tile_bytes_per_block"] >= 32 * 32 * 4
    source = Path(launch["file"]).read_text().splitlines()
    lines = {(remark["kind"], source[remark["line"] - 1].strip().split("(")[0]) for remark in found["remarks"]}
    assert {("pipelined", "for step in T.Pipelined"), ("cache", "T.copy"), ("packed", "T.gemm")} <= lines
    assert f"  line {launch['line']}: with T.Kernel(" in str(report) and "    flops: 7,864,320\n" in str(report)


def test_the_compilers_own_loops_get_no_warning():
    @T.prim_func
    def exchange(X: T.Tensor(32)):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            X[thread] = T.shfl_xor(X[thread], 5)

    for func in (matmul(40, 50, 70, flip_b=True), exchange):
        assert not tw.compile(func, target="cpu").explain().to_dict()["warnings"]


def test_run_time_sizes_give_formulas():
    (launch,) = launches(add(T.dynamic("n")))
    assert [eval(formula, {"n": 100}) for formula in work(launch)] == [2, 128, 1024, 512]


def test_a_loop_over_data_has_no_figure():
    @T.prim_func
    def kernel(X: T.Tensor(8), count: T.Tensor(1, "int32"), Y: T.Tensor(8)):
        with T.Kernel(1):
            for i in range(count[0] // 64):
                Y[i] = X[i] * 2

    assert work(*launches(kernel))[1:] == ["depends on the data"] * 3


def test_a_triangular_loop_counts_at_its_longest():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n)):
        with T.Kernel(T.ceildiv(n, 3)) as b:
            for i in range(T.min(T.ceildiv((b + 1) * 3, 2), n // 2)):
                T.atomic_max(X[i : i + 1], 1)
            for i in range(T.ceildiv((b + 1) * 3, 2)):
                T.atomic_max(X[i : i + 1], 1)

    assert eval(launches(kernel)[0]["flops"], {"n": 12}) == 4 * (6 + 6)


def test_each_threads_work_counts():
    @T.prim_func
    def kernel(X: T.Tensor(128), Y: T.Tensor(128), total: T.Tensor(1)):
        with T.Kernel(4, threads=32) as b:
            i = b * 32 + T.get_thread_binding()
            Y[i] = X[i] * 2
            T.atomic_add(total[0], 1)

    assert work(*launches(kernel)) == [4, 256, 1024, 1024]


def test_each_launch_has_its_own_figures():
    @T.macro
    def double(X, count):
        with T.Kernel(count) as b:
            X[b] *= 2

    @T.prim_func
    def kernel(X: T.Tensor(8)):
        double(X, 3)
        double(X, 5)
        with T.Kernel(8) as b:
            X[b] = 1
            T.sync_grid()
            X[b] += X[b] * 2

    assert [work(launch)[:2] for launch in launches(kernel)] == [[3, 3], [5, 5], [8, 0], [8, 16]]


def test_a_loop_that_is_not_vectorised_gets_a_warning():
    @T.prim_func
    def kernel(Parent: T.Tensor(8, "int32"), Root: T.Tensor(8, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                node = T.alloc_var("int32", i)
                while Parent[node] != node:
                    node = Parent[node]
                Root[i] = node

    assert "    warning: scalar: not vectorised" in (text := str(tw.compile(kernel).explain()))
    assert "\n      Give the inner loops the same bounds" in text


def test_options_for_gpus_are_reported_as_ignored():
    schedule = tw.Schedule(tf32=True, instruction_order="grouped")
    ignored = said(tw.compile(matmul(32, 32, 32), schedule=schedule).explain(), "ignored")
    assert "`tf32`" in ignored and "`instruction_order`" in ignored


SCRIPT = """
import sys
import tilewright as tw
import tilewright.language as T

@T.prim_func
def double(X: T.Tensor(64)):
    with T.Kernel(1):
        for i in T.Parallel(64):
            X[i] *= 2

for _ in range(int(sys.argv[1])):
    tw.compile(double)
print("from the script")
sys.exit(int(sys.argv[2]))
"""


def explain(tmp_path, *words):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tilewright", "explain", *words]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_the_command_explains_each_kernel_once_even_if_the_script_fails(tmp_path):
    done = explain(tmp_path, "script.py", "2", "3")
    assert done.returncode == 3 and done.stdout.startswith("from the script\ndouble on cpu:")
    assert done.stdout.count("line 9: for i in T.Parallel(64):\n    vectorised:") == 1


@pytest.mark.slow
def test_the_command_prints_json_alone(tmp_path):
    done = explain(tmp_path, "--json", "script.py", "1", "0")
    assert (done.returncode, done.stderr) == (0, "from the script\n")
    assert [report["launches"][0]["flops"] for report in json.loads(done.stdout)] == [64]


def test_the_command_says_when_there_is_no_kernel(tmp_path):
    done = explain(tmp_path, "script.py", "0", "0")
    assert done.returncode == 1 and "made no kernel" in done.stderr
