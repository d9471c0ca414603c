"""Isolation, early stopping, interruption, executors and the tuning file."""

import fcntl
import json
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, whole
from programs import add
from searches import BLOCKS, QUICK, Scripted, block_of, tuned_add

import tilewright as tw
import tilewright.language as T
from tilewright.autotuner import AutoTuner, set_autotune_inputs
from tilewright.profiling.hardware import Site
from tilewright.runtime import sandbox
from tilewright.tuning import file as tuning_file
from tilewright.tuning import measurement, search
from tilewright.tuning.machine_lock import MachineLock
from tilewright.tuning.snapshot import Snapshot


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "tilewright")
    return caplog


def troubled(trouble):
    @T.prim_func
    def main(address: T.ptr, Y: T.Tensor((1,), T.int32)):
        with T.Kernel(1):
            X = T.make_tensor(address, (1 << 30, 1 << 14), T.int32)
            T.device_assert(X[0, 0] != (trouble == "assert"), "unlucky")
            Y[0] = X[(1 << 30) - 1, 0] if trouble == "crash" else X[0, 0]
            if trouble == "hang":
                while Y[0] > 0:
                    T.atomic_max(Y[0], 1)

    return main


class Impatient(Executor):
    """Only the candidate that hangs has a short time limit, so that a busy machine fails no other."""

    def __init__(self, executor):
        self.executor = executor

    def submit(self, function, /, *args):
        if function is measurement.measure and "while" in (job := args[0]).recipe.func.script():
            args = [replace(job, rules=replace(job.rules, timeout=0.5))]
        return self.executor.submit(function, *args)


def tune_troubled(*troubles, executor):
    tuner = AutoTuner(troubled, [{"trouble": trouble} for trouble in troubles]).set_compile_args(-1)
    return tuner.set_profile_args(supply_prog=lambda _: [np.ones(4, np.int32)]).run(
        executor=Impatient(executor), **QUICK
    )


def test_candidates_that_crash_hang_or_fault_are_survived(log):
    with ThreadPoolExecutor(2) as pool:
        assert tune_troubled("crash", "hang", "assert", None, executor=pool).config == {"trouble": None}
    for reason in ("crashed (Segmentation fault)", "it took more than 0.5 s", "KernelError: assertion failed: unlucky"):
        assert reason in log.text


def test_memory_behind_a_raw_address_is_never_the_callers():
    @tw.autotune(configs=[{"step": 1}], **QUICK)
    @tw.jit
    def bump(address: T.ptr, step=0):
        with T.Kernel(1):
            T.make_tensor(address, (1,), T.int32)[0] += step

    mine, spare = np.zeros((2, 1), np.int32)
    with pytest.raises(tw.ArgumentError, match="raw addresses"):
        bump(mine.ctypes.data)
    with set_autotune_inputs(spare.ctypes.data):
        bump(mine.ctypes.data)
    assert mine[0] == 1 < spare[0]


def test_each_timed_call_starts_from_the_same_data():
    @tw.autotune(configs=[{"step": 1}], warmup=1, rep=5)
    @tw.jit
    def count(X: T.Tensor((1,), T.int32), step=0):
        with T.Kernel(1):
            T.device_assert(X[0] == 7)
            X[0] += step

    count(x := np.full(1, 7, np.int32))
    assert x[0] == 8


def test_a_candidate_cannot_pass_on_what_an_earlier_one_left_in_memory():
    def doubling(block):
        @T.prim_func
        def main(X: T.Tensor((40,)), Y: T.Tensor((40,))):
            with T.Kernel(40 // block) as b:
                for i in T.Parallel(block):
                    Y[b * block + i] = 2 * X[b * block + i]

        return main

    tuner = AutoTuner(doubling, BLOCKS[1:]).set_compile_args(-1)
    assert tuner.run(ref_prog=lambda x: 2 * x, executor=Scripted({8: 2, 16: 1}), **QUICK).config == {"block": 8}


def test_a_snapshot_keeps_strides_alignment_and_overlaps():
    memory = np.arange(64, dtype=np.float32)
    views = [memory[1:33], memory[40:8:-2], memory[48:].reshape(4, 4).T, np.broadcast_to(memory[3:4], 5), memory[:0]]
    *copies, number = pickle.loads(pickle.dumps(Snapshot([*views, 3]))).restore()
    for view, copy in zip(views[:4], copies, strict=False):
        assert_same(copy, view)
        assert copy.strides == view.strides and (copy.ctypes.data - view.ctypes.data) % 64 == 0
    copies[0][:] = -1
    assert copies[1][-1] == copies[3][0] == -1 and memory.min() == 0 and (number, copies[4].size) == (3, 0)


def test_what_cannot_fit_is_dropped_and_a_simulators_time_is_no_gpus(log):
    def copying(size):
        @T.prim_func
        def main(X: T.Tensor((64,)), Y: T.Tensor((64,))):
            with T.Kernel(1, threads=size):
                Y[T.get_thread_binding()] = X[T.get_thread_binding()]

        return main

    result = AutoTuner(copying, [{"size": 2048}, {"size": 64}]).set_compile_args(-1, "sim:sm_80").run(**QUICK)
    assert result.config == {"size": 64} and result.hardware.startswith("sim:sm_80 on ")
    assert "at most 1024 threads" in log.text and "which is no GPU's" in log.text


def test_slow_and_repeated_candidates_are_not_timed_in_full(log):
    def spinning(steps, threads):
        @T.prim_func
        def main(X: T.Tensor((1,)), Y: T.Tensor((1,))):
            with T.Kernel(1, threads=threads):
                x = T.alloc_var(T.float32, X[0])
                for _ in T.serial(steps):
                    x = T.sqrt(x * x + 1)
                Y[0] = x

        return main

    configs = [{"steps": steps, "threads": threads} for steps, threads in ((1, 32), (1, 64), (1 << 20, 32))]
    with ThreadPoolExecutor(1) as in_order:
        result = AutoTuner(spinning, configs).set_compile_args(-1).run(1, 20, early_stop=True, executor=in_order)
    assert result.config == configs[0]
    assert "same machine code" in log.messages[1] and "dropped early" in log.messages[2]


def test_a_final_corrects_a_lucky_time():
    executor = Scripted(lambda job: {4: 1.2 if job.is_exempt else 0.9, 8: 1, 16: 2}[block_of(job)])
    kernel = tuned_add(executor=executor)[0](8)
    assert (kernel.config, kernel.latency) == ({"block": 8}, 1)
    assert [block_of(job) for job in executor.jobs if job.is_exempt] == [4, 8, 4, 8]


def test_times_from_unlike_machines_are_never_compared():
    def script(job):
        if job.is_exempt:
            return {4: 30, 16: 10}[block_of(job)], "an old machine"
        return {4: (1, "a new machine"), 8: (2, "a new machine"), 16: (10, "an old machine")}[block_of(job)]

    result = AutoTuner(lambda block: add(20, block=block), BLOCKS).run(executor=Scripted(script), **QUICK)
    assert (result.config, result.latency, result.hardware) == ({"block": 16}, 10, "an old machine")


def test_a_mixed_cluster_holds_its_final_on_this_kind_of_machine():
    executor = Scripted({4: (1e-9, "another machine"), 8: 1e6})
    result = AutoTuner(lambda block: add(20, block=block), BLOCKS[:2]).run(executor=executor, **QUICK)
    assert result.hardware == Site("cpu").hardware() and 1e-9 < result.latency < 1e6


@pytest.mark.parametrize("is_mended", [False, True])
def test_an_interrupted_search_goes_on_where_it_stopped(cache_folder, is_mended):
    def script(job):
        if block_of(job) == 16:
            raise KeyboardInterrupt
        return block_of(job)

    with pytest.raises(KeyboardInterrupt):
        tuned_add(executor=Scripted(script))[0](8)
    search._in_process.clear()
    executor = Scripted(block_of)
    if is_mended:  # A result from before is still held to today's reference.
        with pytest.raises(tw.CompileError, match="all 3 candidates failed"):
            tuned_add(executor=executor, ref_prog=np.subtract)[0](8)
    else:
        assert tuned_add(executor=executor)[0](8).config == {"block": 4}
    assert [block_of(job) for job in executor.jobs if not job.is_exempt] == [16]
    assert not search._in_process


SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np, tilewright as tw, tilewright.language as T
print("started", flush=True)
tw.set_log_level("INFO")

@tw.autotune(configs=[{"hangs": False}, {"hangs": True}], timeout=None, progress=True, executor=ThreadPoolExecutor(1))
@tw.jit
def spin(Y: T.Tensor((1,), T.int32), hangs=False):
    with T.Kernel(1):
        while Y[0] > 1 - hangs:
            T.atomic_max(Y[0], 1)

spin(np.ones(1, np.int32))
"""


def test_ctrl_c_ends_a_script_with_no_main_guard_and_its_hung_worker(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hears = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "start_new_session": True}
    with subprocess.Popen([sys.executable, script], **pipes, **hears) as process:
        seen = ""
        while "{'hangs': False}" not in seen and (line := process.stderr.readline()):
            seen += line
        os.killpg(process.pid, signal.SIGINT)
        seen += process.stderr.read()
        assert process.stdout.read() == "started\n"
    assert "tuning spin" in seen and "0/2" in seen and "will go on from here" in seen and "KeyboardInterrupt" in seen
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_timing_excludes_compiling_and_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    order, machine_lock = [], MachineLock("a search")

    def enter(lock):
        with lock():
            order.append(lock.__name__)

    timer, compiler = (
        threading.Thread(target=enter, args=[lock]) for lock in (machine_lock.timing, machine_lock.compiling)
    )
    with machine_lock.compiling():
        enter(machine_lock.compiling)
        timer.start()
        while not _is_locked(next(tmp_path.glob("*queue*"))):
            timer.join(0.01)
        compiler.start()
        compiler.join(0.1)
        assert order == ["compiling"]
    timer.join(), compiler.join()
    assert order == ["compiling", "timing", "compiling"]


def _is_locked(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_worker_that_has_gone_or_has_other_settings_is_replaced(monkeypatch):
    def tune():
        return AutoTuner(add, [{"n": 8}]).run(**QUICK).hardware

    assert tune() == Site("cpu").hardware()
    sandbox._idle[-1]._process.kill()
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    assert tune().endswith(", 3 threads")


def test_the_tuning_file_spares_a_search_until_something_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING_FILE", str(path := tmp_path / "tuning.json"))

    def tune(n=20, configs=BLOCKS[:2], **options):
        executor = Scripted({4: 2, 8: 1.23456, 16: 3})
        kernel = tuned_add(configs, executor=executor, ref_prog=np.add, skip_check=True, **options)[0](n)
        assert kernel.latency == pytest.approx(1.235, 1e-3) and kernel.ref_latency > 0
        return kernel.config["block"], bool(executor.jobs)

    assert [tune(), tune()] == [(8, True), (8, False)]
    (entry,) = tuning_file.read(path).values()
    arguments = "label=null, n=20, short=0, A=float32[20], B=float32[20], C=float32[20]"
    assert entry.key == ("tuned_add.factory", arguments, Site("cpu").hardware()) and entry.config == {"block": 8}
    assert [tune(24), tune(24), tune()] == [(8, True), (8, False), (8, False)]
    assert tune(slip=1) == tune(slip=1, configs=BLOCKS) == (8, True)

    tuning_file.add(path, replace(entry, config={"block": 4}, fingerprint=None))
    assert tune() == (4, False)
    path.write_text(path.read_text().replace(json.dumps(entry.hardware), '"another machine"'))
    assert tune() == (8, True) and len(tuning_file.read(path)) == 3


def test_sizes_from_a_closure_have_their_own_entries(tmp_path):
    def tune(n):
        return AutoTuner(lambda block: add(n, block=block), BLOCKS[:1]).run(tuning_file=tmp_path / "t.json", **QUICK)

    for n in (8, 9):
        assert_same(tune(n).kernel.get_profiler()(whole(n), whole(n), out := whole(n)) or out, whole(n) * 2)
    assert len(tuning_file.read(tmp_path / "t.json")) == 2


def test_a_bad_tuning_file_costs_no_search(tmp_path, caplog):
    (path := tmp_path / "t.json").write_text("{")
    with pytest.raises(tw.ArgumentError, match="damaged"):
        tuned_add(tuning_file=path, executor=Scripted({}))[0](8)
    path.unlink()
    executor = Scripted(lambda job: path.write_text("{"))
    assert tuned_add(BLOCKS[:1], tuning_file=path, executor=executor)[0](8).config == BLOCKS[0]
    assert "damaged" in caplog.text and path.read_text() == "{"


@pytest.mark.slow
def test_a_crash_does_not_break_a_process_pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert tune_troubled("crash", None, executor=pool).config == {"trouble": None}
        assert pool.submit(abs, -1).result() == 1


@pytest.mark.slow
def test_a_search_spreads_over_a_dask_cluster(tmp_path, log):
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**settings, local_directory=tmp_path) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers, executor = client.run(os.getpid), client.get_executor()
        assert tune_troubled("crash", "hang", None, executor=executor).config == {"trouble": None}
        assert client.run(os.getpid) == workers

        # Other thread counts make the two workers unlike each other, and unlike this process.
        for threads, worker in enumerate(workers, 101):
            client.run(lambda n: os.environ.update(TILEWRIGHT_NUM_THREADS=str(n)), threads, workers=[worker])
        configs = [{"block": 4, "short": 1}, *({"block": n} for n in range(1, 13))]
        options = {"executor": executor, "ref_prog": np.add, "tuning_file": tmp_path / "t.json"}
        kernel = tuned_add(configs, **options)[0](100)
        assert client.run(lambda: len(sandbox._idle)) == dict.fromkeys(workers, 1)
    assert_same(kernel(whole(100), whole(100)), whole(100) * 2)
    (entry,) = tuning_file.read(tmp_path / "t.json").values()
    assert entry.hardware.endswith(("101 threads", "102 threads")) and "in the final" in log.text
