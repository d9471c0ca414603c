"""The disk cache. TILEWRIGHT_FORBID_COMPILE is how these tests tell a hit from a miss."""

import errno
import os
import runpy
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, run_script, whole
from programs import add, matmul

import tilewright as tw
from tilewright.cli.main import main
from tilewright.runtime.cache import disk, fingerprint

pytestmark = pytest.mark.usefixtures("cache_folder")

TESTS = Path(__file__).parents[2]
CHECKED = """
import tilewright.language as T

@T.prim_func
def checked(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
    with T.Kernel(1):
        assert A[0] >= 0, "the first is negative"
        T.print(A[0])
        for i in T.Parallel(8):
            B[i] = A[i] + 1
"""


@contextmanager
def no_compiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
        yield


def doubles(n=8, target="cpu"):
    x = whole(n)
    assert_same(tw.compile(add(n), -1, target=target)(x, x), x + x)


def files():
    return sorted(path for path, _ in disk.entries())


@pytest.mark.parametrize("name", ["cpu", "sim:sm_90a"])
def test_a_hit_is_the_same_kernel(name):
    a, func = whole((64, 64), "float16"), lambda: matmul(64, 64, 64, dtype="float16")
    first = tw.compile(func(), -1, target=name)
    with no_compiles():
        second = tw.compile(func(), -1, target=name)
        assert_same(second(a, a), a.astype("f") @ a.astype("f"))
        assert second.get_kernel_source() == first.get_kernel_source()
        assert second.explain().to_dict() == first.explain().to_dict()


@pytest.mark.parametrize(("real", "simulated"), [("cuda:sm_80", "sim:sm_80"), ("hip:gfx942", "sim:gfx942")])
def test_the_simulator_shares_a_gpus_entries(real, simulated, monkeypatch):
    tw.compile(add(8), -1, target=real)
    with no_compiles():
        doubles(8, simulated)
    doubles(9, simulated)
    monkeypatch.setattr("tilewright.runtime.gpu.executable.compile_program", None)
    program = tw.compile(add(9), -1, target=real)._executable._fast
    assert real.startswith("cuda") or program.object_code.startswith(b"\x7fELF")


def test_a_killed_writers_temporary_file_goes_at_a_later_write(tmp_path):
    disk.write(key := disk.key_for("first"), "first")
    saved, entry = tmp_path / "add.kernel", disk.folder() / key[0] / (key[0] * 64)
    left, fresh = ([path.with_name(f"{path.name}.{digit * 12}.tmp") for path in (saved, entry)] for digit in "ab")
    strangers = [tmp_path / f"notes.{'a' * 12}.tmp"]
    for path in (*left, *fresh, *strangers):
        path.write_text("half")
    for path in (*left, *strangers):
        os.utime(path, (0, 0))
    disk.write(key, "second")
    tw.compile(add(8), target="interpret").save(saved)
    assert not any(path.exists() for path in left)
    assert all(path.exists() for path in (*fresh, *strangers))


def test_whatever_changes_the_code_is_a_miss(monkeypatch):
    options = {"func": add(8), "out_idx": -1, "target": "cpu"}
    tw.compile(**options)
    changes = [
        {"func": add(9)},
        {"func": add(8, "int32")},
        {"out_idx": None},
        {"target": "cpu:neon"},
        {"schedule": tw.Schedule(store_cache="cs")},
        {"pass_configs": {"tl.enable_fast_math": True}},
    ]
    with no_compiles():
        tw.compile(**options)
        for change in changes:
            with pytest.raises(tw.CompileError, match=r"add needs compiling for cpu.*TILEWRIGHT_FORBID_COMPILE"):
                tw.compile(**options | change)
        for name in ("cpu", "compiler"):
            with monkeypatch.context() as patch, pytest.raises(tw.CompileError, match="needs compiling"):
                patch.setattr(fingerprint, name, lambda: "another")
                tw.compile(**options)


def test_a_variant_that_was_not_warmed_up_is_a_compile_too():
    kernel, x = tw.compile(add(8), target="cpu"), whole(8)
    with no_compiles(), pytest.raises(tw.CompileError, match="aliases"):
        kernel(x, x, x)
    kernel(x, x, x)
    assert_same(x, 2 * whole(8))


@pytest.mark.parametrize("name", ["cpu", "sim:sm_80"])
def test_a_kernel_that_has_moved_is_found_and_points_to_its_new_place(name, tmp_path, capsys):
    old, new = tmp_path / "old.py", tmp_path / "new.py"
    old.write_text(CHECKED)
    new.write_text("\n" * 10 + CHECKED.replace("        assert", "        # A comment.\n        assert"))
    tw.compile(runpy.run_path(str(old))["checked"], -1, target=name)
    with no_compiles():
        kernel = tw.compile(runpy.run_path(str(new))["checked"], -1, target=name)
    assert kernel(np.full(8, 41, "i")).tolist() == [42] * 8 and "41" in capsys.readouterr().out
    with pytest.raises(tw.KernelError, match="the first is negative") as caught:
        kernel(np.full(8, -1, "i"))
    assert (caught.value.location.file, caught.value.location.line) == (str(new), 18)
    assert [(launch["file"], launch["line"]) for launch in kernel.explain().to_dict()["launches"]] == [(str(new), 16)]


def flipped(data):
    return data[:-30] + bytes([data[-30] ^ 1]) + data[-29:]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], flipped])
def test_damaged_entries_are_rebuilt(damage):
    doubles()
    for path in files():
        path.write_bytes(damage(path.read_bytes()))
    doubles()
    with no_compiles():
        doubles()


def test_an_entry_under_another_name_is_not_believed():
    first, second = disk.key_for(1), disk.key_for(2)
    disk.write(first, "first")
    disk.write(second, "second")
    shutil.copy(disk.folder() / first[0] / first, disk.folder() / second[0] / second)
    assert (disk.read(first), disk.read(second)) == ("first", None)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_costs_one_warning(code, monkeypatch, caplog):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    doubles()
    before = files()
    monkeypatch.setattr(Path, "replace", fail)
    doubles(9)
    doubles(10)
    assert [os.strerror(code) in record.getMessage() for record in caplog.records] == [True]
    assert files() == before
    with no_compiles():
        doubles()


def test_the_folder_is_private_and_one_that_is_not_goes_unused(cache_folder, caplog, monkeypatch):
    doubles()
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [cache_folder, *cache_folder.rglob("*")])
    with monkeypatch.context() as patch, no_compiles(), pytest.raises(tw.CompileError):
        patch.setattr(os, "geteuid", lambda: 54321)
        doubles()
    assert "belongs to another user" in caplog.text
    cache_folder.chmod(0o777)
    with no_compiles(), pytest.raises(tw.CompileError):
        doubles()


def test_the_size_is_capped_and_what_is_in_use_stays(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    disk.write(kept := disk.key_for("kept"), "kept")
    for number in range(200):
        disk.write(disk.key_for(number), os.urandom(12_000).hex())
        assert disk.read(kept) == "kept"
        os.utime(disk.folder() / kept[0] / kept, (2**32, 2**32))  # File times are too coarse for a loop this quick.
    assert 1 << 19 < sum(path.stat().st_size for path in files()) <= 1 << 20
    os.utime(path := disk.folder() / kept[0] / kept, (0, 0))
    assert disk.read(kept) and path.stat().st_mtime > 0


def test_it_can_be_turned_off(monkeypatch):
    tw.disable_cache()
    doubles()
    tw.enable_cache()
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    doubles()
    assert not files()
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1G")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_MB must be a whole number"):
        doubles()


def test_the_command_describes_and_clears_only_its_own_files(cache_folder, capsys):
    doubles()
    strangers = [cache_folder.parent / "notes", files()[0].with_name("notes")]
    for path in strangers:
        path.write_text("mine")
    main(["cache", "info"])
    assert f"{cache_folder}\nEntries  {len(files())}, taking" in capsys.readouterr().out
    main(["cache", "clear"])
    assert not files() and all(path.exists() for path in strangers)


SCRIPT = f"""
import sys
sys.path.insert(0, {str(TESTS)!r})
import numpy as np, tilewright as tw
from programs import add
x = np.arange(8, dtype="f")
assert (tw.compile(add(8), -1)(x, x) == 2 * x).all()
print("llvmlite.binding" in sys.modules)
"""


@pytest.mark.slow
def test_processes_may_race_and_the_next_needs_no_compiler(tmp_path):
    (script := tmp_path / "race.py").write_text(SCRIPT)
    racers = [subprocess.Popen([sys.executable, script], stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert not any(path.suffix for path in files())
    with no_compiles():
        loads_llvm = run_script(tmp_path, SCRIPT).strip() == "True"
    assert not loads_llvm or (sys.platform, os.uname().machine) != ("linux", "x86_64")


def test_an_edit_to_the_compiler_changes_the_key_and_one_after_the_import_stops_the_cache(tmp_path, monkeypatch):
    root = tmp_path / "tilewright"
    (source := root / "targets" / "cpu" / "gemm.py").parent.mkdir(parents=True)
    monkeypatch.setattr(fingerprint, "_ROOT", str(root))
    monkeypatch.setattr(fingerprint, "compiler", fingerprint.compiler.__wrapped__)
    monkeypatch.setattr(fingerprint, "IMPORTED_AT", 2**63)
    keys = set()
    for text in ("ROWS = 6", "ROWS = 5", "ROWS = 6"):
        source.write_text(text)
        os.utime(source, (1, 1))
        keys.add(key := disk.key_for("kernel"))
    assert len(keys) == 2
    monkeypatch.setattr(fingerprint, "IMPORTED_AT", 0)
    disk.write(key, "compiled by a mixture of the two")
    assert disk.key_for("kernel") is None and not files()
