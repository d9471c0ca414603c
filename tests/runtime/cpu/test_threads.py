"""Threads, forks and memory. Whatever depends on the state of the process gets a new one."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, run_script, whole
from programs import matmul

import tilewright as tw
import tilewright.language as T

PRELUDE = f"""
        import os, sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        import numpy as np
        import tilewright as tw, tilewright.language as T
        from programs import add, matmul

        a = np.random.default_rng(0).integers(-3, 4, (300, 300)).astype("f")
        expected = np.einsum("ik,kj", a, a)
        def multiply():
            assert (product(a, a) == expected).all()
        product = tw.compile(matmul(300, 300, 300), -1)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_many_python_threads_may_compile_and_call():
    shared = tw.compile(matmul(*T.dynamic("m n k")), -1)

    def work(seed):
        own = tw.compile(matmul(100 + seed, 90, 80), -1)
        a, b = whole((100 + seed, 80), seed=seed), whole((80, 90), seed=seed)
        for _ in range(30):
            assert_same(shared(a, b), a @ b)
            assert_same(own(a, b), a @ b)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_the_gil_is_released():
    @T.prim_func
    def spin(State: T.Tensor(2, "int32"), Same: T.Tensor(2, "int32")):
        with T.Kernel(1):
            turns = T.alloc_var("int64")
            while State[1] == 0 and turns < 20_000_000_000:
                Same[0] = 1  # It may be State, so each pass must read that again.
                turns += 1
            Same[0] = 2 + State[1]

    kernel, state = tw.compile(spin), np.zeros(2, np.int32)
    caller = threading.Thread(target=kernel, args=(state, state))
    caller.start()
    while state[0] == 0 and caller.is_alive():
        pass
    state[1] = 1
    caller.join()
    assert state[0] == 3


@on_linux
@pytest.mark.parametrize("count", [1, 5])
def test_the_thread_count_can_be_set_and_numpy_alone_is_imported(tmp_path, count):
    script = """
        before = len(os.listdir("/proc/self/task"))
        for _ in range(50):
            multiply()
        print(len(os.listdir("/proc/self/task")) - before)
        assert not {"torch", "ml_dtypes", "numpy.ma"} & set(sys.modules)
    """
    printed = run_script(tmp_path, PRELUDE + script, env=os.environ | {"TILEWRIGHT_NUM_THREADS": str(count)})
    assert int(printed) == count - 1


def test_a_bad_thread_count_is_an_error(tmp_path):
    with pytest.raises(AssertionError, match="DeviceError: TILEWRIGHT_NUM_THREADS must be a number"):
        run_script(tmp_path, PRELUDE + "        multiply()", env=os.environ | {"TILEWRIGHT_NUM_THREADS": "many"})


@on_linux
def test_pytorchs_threads_are_shared_and_a_forked_child_gets_its_own(tmp_path):
    script = """
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).exp()
        before = len(os.listdir("/proc/self/task"))
        multiply()
        print(len(os.listdir("/proc/self/task")) - before, flush=True)
        if (child := os.fork()) == 0:
            multiply()
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(tmp_path, PRELUDE + script, env=os.environ | {"TILEWRIGHT_NUM_THREADS": "2"}).split() == [
        "0",
        "7",
    ]


@on_linux
@pytest.mark.slow
def test_pytorchs_team_keeps_its_size(tmp_path):
    """OpenMP would end a thread, and start another, each time that the size changed."""
    script = """
        import torch
        torch.set_num_threads(len(os.sched_getaffinity(0)) + 1)
        teams = set()
        for _ in range(5):
            torch.ones(1 << 22).exp()
            multiply()
            teams.add(frozenset(os.listdir("/proc/self/task")))
        print(len(teams))
    """
    assert run_script(tmp_path, PRELUDE + script, env=os.environ | {"TILEWRIGHT_NUM_THREADS": ""}).strip() == "1"


@on_linux
@pytest.mark.parametrize("is_cached", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_forked_child_follows_its_own_affinity_and_can_compile_whatever_its_parent_was_doing(tmp_path, is_cached):
    """After a hit in the cache, the other thread has yet to import the compiler."""
    environment = os.environ | {"TILEWRIGHT_NUM_THREADS": "", "TILEWRIGHT_CACHE_DIR": str(tmp_path / "cache")}
    if is_cached:
        run_script(tmp_path, PRELUDE + "        multiply()", env=environment)
    script = """
        import signal, threading
        multiply()

        def compile_for_ever():
            for size in range(1, 10**6):
                tw.compile(add(size)).explain()

        threading.Thread(target=compile_for_ever, daemon=True).start()
        for turn in range(6):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
                multiply()
                x = np.ones(100 + turn, "f")
                assert (tw.compile(add(len(x), block=32), -1)(x, x) == 2).all()
                os._exit(len(os.listdir("/proc/self/task")))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        os._exit(0)
    """
    assert run_script(tmp_path, PRELUDE + script, env=environment).split() == ["1"] * 6


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.slow), "spawn"])
def test_a_kernel_can_be_sent_to_a_worker_which_compiles_nothing(tmp_path, method):
    script = f"""
        import multiprocessing
        if __name__ == "__main__":
            multiply()
            os.environ.update(TILEWRIGHT_FORBID_COMPILE="1", TILEWRIGHT_CACHE_MB="0")
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print((pool.apply(product, (a, a)) == expected).all())
    """
    assert run_script(tmp_path, PRELUDE + script).strip() == "True"


@on_linux
def test_running_out_of_scratch_memory_is_an_error(tmp_path):
    script = """
        import resource

        @T.prim_func
        def greedy(A: T.Tensor(1, "int32")):
            with T.Kernel(1):
                tile = T.alloc_shared(1 << 25, "int64")
                tile[A[0]] = 1
                A[0] = tile[A[0]]

        kernel = tw.compile(greedy, target="cpu")
        multiply()
        room = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (128 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        try:
            kernel(np.zeros(1, np.int32))
        except tw.KernelError as error:
            print(error)
        multiply()
    """
    assert "not enough memory" in run_script(tmp_path, PRELUDE + script)


@on_linux
def test_a_child_can_compile_if_it_is_forked_during_its_parents_first_use_of_llvm(tmp_path):
    script = """
        import os, signal, threading, time
        import numpy as np
        from llvmlite.binding import ffi
        from tilewright import ops

        inside, x = threading.Event(), np.ones(8, "f")
        ffi.register_lock_callback(lambda: inside.is_set() or inside.set() or time.sleep(0.3), lambda: None)
        (thread := threading.Thread(target=ops.add, args=(x, x))).start()
        inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(ops.add(x, x)[0]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(tmp_path, script, env=os.environ | {"TILEWRIGHT_CACHE_MB": "0"}).strip() == "2"


def test_a_fork_lets_a_thread_that_is_importing_make_and_drop_expressions(tmp_path):
    script = """
        import os, signal, threading, time
        from tilewright.forks import delaying_forks
        from tilewright.ir import build

        def load():
            with delaying_forks():
                inside.set()
                time.sleep(0.2)
                build.index(123_456_789)

        signal.alarm(60)
        inside = threading.Event()
        threading.Thread(target=load).start()
        inside.wait()
        if (child := os.fork()) == 0:
            os._exit(build.index(987_654_321).value % 10)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(tmp_path, script).strip() == "1"
