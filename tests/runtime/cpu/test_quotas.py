"""Control groups, laid out as containers show them."""

import ctypes

import pytest

from tilewright.ir.dtypes import INT64
from tilewright.runtime.cpu import threads
from tilewright.runtime.cpu.linker import link
from tilewright.targets.cpu.isa import host_machine
from tilewright.targets.host.abi import MAX_THREADS
from tilewright.targets.host.export.cores import CPU_QUOTA, define_cpu_quota
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER

V1 = ("cgroup", "rw,cpu,cpuacct")
V2 = ("cgroup2", "rw")


@pytest.fixture(scope="module", params=["in Python", "exported"])
def cpu_quota(request):
    if request.param == "in Python":
        return threads.cpu_quota
    define_cpu_quota(module := Module())
    entry = Code(module, "entry", [POINTER], INT64, exported=True)
    entry.finish(entry.call(CPU_QUOTA, entry.args, INT64))
    library = link(Compilation(module, host_machine(), optimize=False).object_code, {}, ["entry"])

    def native(process):
        found = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(library["entry"])(bytes(process))
        return None if found == MAX_THREADS else found

    return native


def v1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "root", "system", "limits", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", "/", V2, {"cpu.max": "max 100000\n"}, None),
        ("0::/", "/", V2, {"cpu.max": "1000 100000\n"}, 1),
        ("0::/pod/app", "/", V2, {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        ("0::/pod/app", "/", V2, {"other/cpu.max": "100000 100000"}, None),
        ("3:cpuset:/x\n2:cpu,cpuacct:/docker/a1", "/docker/a1", V1, v1(".", 400000), 4),
        ("2:cpu,cpuacct:/jobs/7\n0::/", "/", V1, v1("jobs/7", 150000) | v1(".", -1), 2),
        ("2:cpu,cpuacct:/", "/", V1, v1(".", -1), None),
        ("2:cpu,cpuacct:/docker/a1/x", "/docker/a1", V1, v1("x", 100000) | v1(".", 400000), 1),
        ("2:cpu,cpuacct:/docker/a12", "/docker/a1", V1, v1("2", 100000) | v1(".", 400000), 4),
        ("3:cpuset:/x", "/", ("cgroup", "rw,cpuset"), v1("x", 100000), None),
        ("0::/../outside", "/", V2, {"cpu.max": ""}, None),
    ],
)
def test_a_quota_is_found(cpu_quota, tmp_path, membership, root, system, limits, expected):
    mounted_at = tmp_path / "groups"
    for name, text in limits.items():
        (mounted_at / name).parent.mkdir(parents=True, exist_ok=True)
        (mounted_at / name).write_text(text)
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 22 0:26 {root} {mounted_at} ro shared:4 - {system[0]} none {system[1]}\n"
    )
    assert cpu_quota(tmp_path) == expected


def test_there_need_be_no_control_groups(cpu_quota, tmp_path):
    assert cpu_quota(tmp_path) is None


@pytest.mark.parametrize(("quota", "setting", "expected"), [(None, "", 8), (3, "", 3), (20, "", 8), (3, "5", 5)])
def test_the_thread_count_is_the_tighter_limit_unless_it_is_set(monkeypatch, quota, setting, expected):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setattr(threads, "_quota", lambda: quota)
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", setting)
    assert threads.thread_count() == expected
