"""Exported kernels in whole C programs: linking, threads, and CPUs that lack their instructions."""

import os
import platform
import re
from pathlib import Path

import pytest
from exported import STRICT, command, needs, needs_cc

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.cpu.threads import thread_count
from tilewright.targets.cpu.isa import best_instruction_set, host_machine, instruction_sets
from tilewright.targets.host.export.features import checkable, required
from tilewright.targets.llvm.machine import Machine

pytestmark = needs_cc
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for x86")
SOURCE = Path(__file__).with_name("export_program.c")
OBJECTS = ["square.o", "square_again.o", "relay.o"]
BLOCKS, WIDTH, n = 50, 1 << 14, T.dynamic("n")


@T.prim_func
def square(X: T.Tensor(n, "float32"), Y: T.Tensor(n, "float32"), Blocks: T.Tensor(1, "float32")):
    with T.Kernel(T.ceildiv(n, 1024)) as b:
        for i in T.Parallel(1024):
            Y[b * 1024 + i] = X[b * 1024 + i] * X[b * 1024 + i]
        if T.get_thread_binding() == 0:
            T.atomic_add(Blocks[0], 1)


@T.prim_func
def relay(Flags: T.Tensor(BLOCKS + 1, "int32"), Rows: T.Tensor(BLOCKS * WIDTH, "int32")):
    with T.Kernel(BLOCKS) as b:
        if T.get_thread_binding() == 0:
            while T.atomic_load(Flags[b + 1], "acquire") == 0:
                pass
        T.sync_threads()
        for i in T.Parallel(WIDTH):
            Rows[b * WIDTH + i] = Rows[(b + 1) * WIDTH + i] + i
        T.sync_threads()
        if T.get_thread_binding() == 0:
            T.atomic_store(Flags[b], 1, "release")


def export_all(folder, target, other_target):
    kernel = tw.compile(square, 1)
    kernel.export(folder / "square", target=target)
    kernel.export(folder / "square_again", target=other_target)
    tw.compile(relay).export(folder / "relay", target=other_target)


def build(folder, *inputs, compiler="cc", name="program"):
    command(compiler, *STRICT, "-O1", "-I.", SOURCE, *inputs, "-lpthread", "-o", name, cwd=folder)
    return folder / name


def run(*words, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TILEWRIGHT_")}
    environment |= {f"TILEWRIGHT_{name.upper()}": str(value) for name, value in settings.items()}
    return command(*words, env=environment).splitlines()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    export_all(folder := tmp_path_factory.mktemp("program"), "cpu", f"cpu:{best_instruction_set().name}")
    return folder


@pytest.fixture(scope="module")
def program(folder):
    return build(folder, *OBJECTS)


def test_kernels_share_one_pool_with_a_thread_for_each_core(program, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    (found,) = map(int, run(program, "results", "threads"))
    assert min(thread_count(), 4) <= found <= thread_count()  # The kernels are too small for very many.
    assert run(program, "pinned_thread", "results", "threads", num_threads=" ") == [str(found)]
    assert run(program, "pin", "results", "threads") == ["1"]
    assert run(program, "results", "threads", "six_threads", "results", "threads", num_threads=3) == ["3", "6"]


def test_calls_from_several_threads_have_their_own_errors_and_share_their_atomics(program):
    assert run(program, "concurrent", num_threads=3) == []


def test_the_applications_pool_takes_the_place_of_the_helpers(program):
    assert run(program, "own_pool", "threads", "results", "threads", num_threads=3) == ["1", "3"]


def test_a_child_that_is_forked_during_a_call_gets_its_own_helpers(program):
    assert run(program, "results", "forks", "results", "threads", num_threads=3) == ["3"]


def test_the_helpers_take_none_of_the_applications_signals(program):
    assert run(program, "results", "signals", "threads", num_threads=3) == ["3"]


def test_a_deadlock_is_an_error(program):
    (message,) = run(program, "deadlock", deadlock_seconds=0.02)
    assert re.fullmatch(r"relay: deadlock: every .* waiting for 0.02 s \(test_export_programs.py:\d+\)", message)


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "5000", "2x", "nan"])
def test_a_bad_setting_is_an_error(program, value):
    message = f"TILEWRIGHT_NUM_THREADS must be a number from 1 to 4096, not '{value}'"
    assert run(program, "results", num_threads=value) == [message]
    message = f"TILEWRIGHT_DEADLOCK_SECONDS must be a positive number or inf, not '{value}'"
    assert run(program, "results", deadlock_seconds=value) == ([] if value in ("1.5", "5000") else [message])


@pytest.mark.slow
@needs("readelf")
@pytest.mark.parametrize("flags", ["-fPIE -pie", "-fno-pie -no-pie", "-Wl,--gc-sections -Wl,-z,now -Wl,-z,text"])
def test_each_kind_of_link(folder, flags):
    linked = build(folder, *OBJECTS, *flags.split(), "-Wl,--fatal-warnings", name="linked")
    assert run(linked, "results", "concurrent", "threads", num_threads=3) == ["3"]
    assert re.search(r"GNU_STACK.* RW ", command("readelf", "-lW", linked))


@pytest.mark.slow
def test_a_lack_of_memory_is_an_error_and_a_lack_of_threads_is_none(folder):
    linked = build(folder, *OBJECTS, "-DSTARVED", "-Wl,--wrap=posix_memalign,--wrap=pthread_create", name="starved")
    printed = run(linked, "starve", "results", "threads", num_threads=3)
    assert printed == ["relay: there is not enough memory for its tiles", "1"]


@pytest.mark.slow
def test_shared_libraries_share_the_pool_too_and_can_be_unloaded(folder):
    libraries = [folder / f"lib{name}.so" for name in ("squares", "relay")]
    for library, objects in zip(libraries, (OBJECTS[:2], OBJECTS[2:]), strict=True):
        command("cc", "-shared", "-Wl,-z,text", *objects, "-lpthread", "-o", library, cwd=folder)
    linked = build(folder, *libraries, name="dynamic")
    assert run(linked, "own_pool", "threads", "results", "concurrent", "threads", num_threads=3) == ["1", "3"]
    loader = build(folder, *OBJECTS, f'-DLIBRARY="{libraries[0]}"', "-ldl", name="loader")
    assert run(loader, "unload", num_threads=3) == ["3", "1"] * 3


@on_x86
@pytest.mark.slow
def test_avx512_is_used_where_the_cpu_has_it_and_refused_elsewhere(folder, tmp_path):
    """The other kernels still run, on the runtime that came with it."""
    tw.compile(square, 1).export(tmp_path / "square", target="cpu:avx512")
    printed = run(build(folder, tmp_path / "square.o", *OBJECTS[1:], name="wide"), "all_but_square", "results")
    lacking = "avx512f avx512dq avx512cd avx512bw avx512vl"
    refusal = [f"square: this CPU lacks instructions that it was exported for: {lacking}"]
    assert printed == ([] if instruction_sets()["avx512"].runs_here else refusal)


@on_x86
@needs("qemu-x86_64")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "lacking"),
    [("qemu64", "ssse3 fma"), ("max,-fma", "fma"), ("max,-xsave", "avx"), ("max,level=6", "bmi avx2")],
)
def test_an_old_cpu_is_refused_without_an_illegal_instruction(program, cpu, lacking):
    (message,) = run("qemu-x86_64", "-cpu", cpu, program, "results")
    assert message.startswith("square: this CPU lacks instructions") and f" {lacking} " in f"{message} "


@on_x86
@needs("objdump")
def test_the_cpu_check_and_the_shared_runtime_have_no_avx(folder):
    """A program keeps one object's runtime for all of its kernels, whatever their targets."""
    listing = command("objdump", "-d", "--no-show-raw-insn", folder / "square.o")
    bodies = re.findall(r"<(\S+)>:\n(.*?)(?:\n\n|\Z)", listing, re.DOTALL)
    with_avx = {name for name, body in bodies if re.search(r"\t(v[a-z]|s[ah][lr]x)", body)}
    assert with_avx and not [x for x in with_avx if re.fullmatch(r"square|tilewright_.*|square.(work|cpu_quota)", x)]


@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
@pytest.mark.slow
def test_kernels_for_arm_are_exported_from_any_machine(tmp_path):
    export_all(tmp_path, "cpu:neon", "cpu:neon")
    linked = build(tmp_path, *OBJECTS, "-static", compiler="aarch64-linux-gnu-gcc")
    assert run("qemu-aarch64", "-cpu", "cortex-a53", linked, "results", "own_pool", "concurrent", num_threads=3) == []


def test_a_feature_that_is_not_tested_for_is_not_used():
    x86 = checkable(Machine("x86_64-unknown-linux-gnu", "future", "+avx2,+egpr,+sse2,+sse4a,-avx512f"))
    assert (x86.features, required(x86)) == ("+avx2,+sse2,-avx512f,-egpr,-sse4a", ["avx2"])
    arm = checkable(Machine("aarch64-unknown-linux-gnu", "neoverse-v1", "+dotprod,+sve"))
    assert (arm.cpu, arm.features) == ("generic", "+neon,+dotprod")
    assert not host_machine().lacks(checkable(best_instruction_set().machine))
