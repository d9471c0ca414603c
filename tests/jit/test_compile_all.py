import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from helpers import slow

import tilewright as tw
import tilewright.language as T
from tilewright import ops
from tilewright.jit import batch
from tilewright.ops import dispatch
from tilewright.runtime import sandbox

X = np.arange(64, dtype=np.float32)


def adder(amount):
    @T.prim_func
    def add(A: T.Tensor((64,), T.float32), B: T.Tensor((64,), T.float32)):
        with T.Kernel(1):
            assert A[0] >= 0, "it is negative"
            for i in T.Parallel(64):
                B[i] = A[i] + amount

    return add


@T.prim_func
def too_many_threads(A: T.Tensor((64,), T.float32), B: T.Tensor((64,), T.float32)):
    with T.Kernel(1, threads=4096):
        B[T.get_thread_binding() % 64] = A[0]


def is_caller():
    return threading.current_thread() is threading.main_thread()


@pytest.fixture
def sandbox_does_all(monkeypatch):
    """The caller would otherwise finish these few before a sandbox had started."""
    taken = batch._taken
    monkeypatch.setattr(batch, "_taken", lambda waiting: iter(()) if is_caller() else taken(waiting))
    monkeypatch.setattr(batch, "thread_count", lambda: 2)
    monkeypatch.setattr(batch.fingerprint, "was_edited", lambda: False)


def forbid_compiling(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")


@pytest.mark.parametrize("target", [None, slow("sim:sm_80")])
def test_a_sandboxs_code_serves_the_first_call(target, sandbox_does_all, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.cpu.compiling.lower", None)
    monkeypatch.setattr("tilewright.runtime.gpu.executable.compile_program", None)
    kernels = tw.compile_all(map(adder, range(3)), out_idx=-1, target=target)
    forbid_compiling(monkeypatch)
    for amount, kernel in enumerate(kernels):
        np.testing.assert_array_equal(kernel(X), X + amount)
    with pytest.raises(tw.KernelError, match=r"(?s)it is negative.*assert A\[0\] >= 0"):
        kernels[1](X - 1)


@pytest.mark.slow
def test_a_sandbox_fills_the_disk_cache(cache_folder, sandbox_does_all, monkeypatch):
    tw.compile_all(map(adder, range(2)), out_idx=-1)
    forbid_compiling(monkeypatch)
    np.testing.assert_array_equal(tw.compile(adder(1), out_idx=-1)(X), X + 1)
    monkeypatch.setattr(batch.Batch, "_compile_missing", None)
    np.testing.assert_array_equal(tw.compile_all([adder(0)], out_idx=-1)[0](X), X)


def test_a_sandbox_compiles_while_the_generator_is_still_running(cache_folder, sandbox_does_all, monkeypatch):
    taken, are_done = batch._taken, threading.Event()

    def noted(waiting):
        for number, job in enumerate(taken(waiting)):
            yield job
            if number == 1 and job.code:
                are_done.set()

    def programs():
        yield from map(adder, (11, 12))
        assert are_done.wait(60)
        raise KeyError

    monkeypatch.setattr(batch, "_taken", noted)
    before = set(threading.enumerate())
    with pytest.raises(KeyError):
        tw.compile_all(programs(), out_idx=-1)
    for helper in set(threading.enumerate()) - before:
        helper.join(60)
        assert not helper.is_alive()


def test_a_failure_is_raised_once_the_others_are_compiled(sandbox_does_all, monkeypatch):
    good = tw.compile(adder(5), out_idx=-1)
    with pytest.raises(tw.CompileError, match="threads") as raised:
        tw.compile_all([adder(1), too_many_threads, good], out_idx=-1, target="sim:sm_80")
    assert "program 1, `too_many_threads`" in raised.value.__notes__[0]
    assert raised.value.location.file == __file__
    assert list(good._executables) == ["sim:sm_80"]


def test_a_fault_in_the_compiler_spares_the_others(monkeypatch):
    broken, good = (tw.compile(adder(amount), out_idx=-1) for amount in (1, 2))
    monkeypatch.setattr(batch, "thread_count", lambda: 1)
    monkeypatch.setattr(broken, "_built", lambda target: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        tw.compile_all([broken, good])
    assert "program 0, `add`" in raised.value.__notes__[0]
    forbid_compiling(monkeypatch)
    np.testing.assert_array_equal(good(X), X + 2)


@pytest.mark.slow
def test_a_crash_in_a_sandbox_is_an_error(monkeypatch):
    taken, crashed = batch._taken, threading.Event()

    def crash(waiting):
        if is_caller():
            crashed.wait(60)
            yield from taken(waiting)
            return
        job = waiting.get()
        for process in started:
            process._process.kill()
        crashed.set()
        yield job

    sandbox.close_idle()
    started, make = [], sandbox.Sandbox
    monkeypatch.setattr(sandbox, "Sandbox", lambda: started.append(make()) or started[-1])
    monkeypatch.setattr(batch, "_taken", crash)
    monkeypatch.setattr(batch, "thread_count", lambda: 2)
    with pytest.raises(tw.CompileError, match="its process crashed"):
        tw.compile_all(map(adder, range(2)), out_idx=-1)


def test_the_caller_does_all_where_no_process_can_start(monkeypatch):
    monkeypatch.setattr(sandbox, "_idle", [])
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    kernels = tw.compile_all(map(adder, range(2)), out_idx=-1)
    np.testing.assert_array_equal(kernels[1](X), X + 1)


def test_a_generators_kernels_wait_and_keep_their_options(sandbox_does_all, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.cpu.compiling.lower", None)
    factory = tw.jit(adder, out_idx=-1, target="cpu")
    kernels = tw.compile_all((factory(amount) for amount in (7, 8, 7)), target="sim:sm_80")
    assert kernels[0] is kernels[2] is factory(7)
    forbid_compiling(monkeypatch)
    np.testing.assert_array_equal(factory(8)(X), X + 8)


def test_operators_kernels(monkeypatch):
    x, out = np.random.default_rng(0).random((3, 77), np.float32), np.zeros((3, 77), np.float32)
    dispatch.compiled.cache_clear()
    with monkeypatch.context() as patch:
        forbid_compiling(patch)
        kernels = dispatch.kernels_for(lambda: ops.add(ops.softmax(x, target="cpu"), x, out=out))
    assert len(tw.compile_all(kernels)) == 2
    assert not out.any()
    forbid_compiling(monkeypatch)
    ops.add(ops.softmax(x, target="cpu"), x, out=out)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True) + x, rtol=1e-5)


def test_bad_input():
    assert tw.compile_all([]) == []
    with pytest.raises(tw.ArgumentError, match="expected a list"):
        tw.compile_all(adder(1))
    with pytest.raises(tw.CompileError, match="Call a factory first"):
        tw.compile_all([adder])


@pytest.mark.slow
def test_a_script_with_no_guard_and_pytorchs_threads(tmp_path):
    script = """
        import torch, tilewright as tw, tilewright.language as T
        print("started")
        torch.ones(512, 512) @ torch.ones(512, 512)

        def filler(value):
            @T.prim_func
            def fill(A: T.Tensor((8,), T.int32)):
                with T.Kernel(1):
                    T.fill(A, value)
            return fill

        out = torch.zeros(8, dtype=torch.int32)
        for value, kernel in enumerate(tw.compile_all(map(filler, range(60)), progress=True)):
            kernel(out)
            assert out.tolist() == [value] * 8
    """
    (path := tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    assert "compiling" in done.stderr
