"""The hardware's limits, and the code object."""

import re
import subprocess

import numpy as np
import pytest
from gpus import figures, product
from helpers import assert_same

import tilewright as tw
import tilewright.language as T
from tilewright.targets.amd import linker

needs_lld = pytest.mark.skipif(linker.find_lld() is None, reason="ld.lld is not installed")


@T.prim_func
def count(Out: T.Tensor(64, "int32")):
    with T.Kernel(1, threads=64):
        Out[T.get_thread_binding()] = T.get_thread_binding()


def test_explain_has_the_quickstarts_resources():
    program = product(4096, 4096, 4096, (128, 128, 32), total="float16", threads=256, stages=2)
    found = figures(tw.compile(program, -1, target="hip:gfx942"))
    assert (found["spilled_bytes"], found["agprs"], found["shared_bytes"]) == (0, 0, 16384)
    assert 64 < found["vgprs"] == found["registers"] <= 168
    assert found["resident_blocks"] == (4 if found["vgprs"] <= 128 else 3) == 8 * found["occupancy"]
    mix = found["main_loop"]
    assert (mix["mfma"], mix["vmem_read"], mix["ds_read"]) == (32, 4, 8) and sum(mix.values()) - 32 <= 52
    assert found["alu_memory_switches"] <= 5 and found["modelled_cycles"] >= 32 * 16


def test_an_array_that_scratch_memory_cannot_hold_goes_to_global_memory(caplog):
    def program(size):
        @T.prim_func
        def kernel(Places: T.Tensor(64, "int32"), Out: T.Tensor(64, "int32")):
            with T.Kernel(1, threads=64):
                table, t = T.alloc_local(size, "int32"), T.get_thread_binding()
                table[Places[t]] = t
                Out[t] = table[Places[t] // 2 * 2]

        return kernel

    places = np.arange(64, dtype=np.int32) * 2
    assert_same(tw.compile(program(1024), -1, target="sim:gfx942")(places), places // 2)
    assert figures(tw.compile(program(28 * 1024), -1, target="hip:gfx942"))["spilled_bytes"] >= 112 * 1024
    assert_same(tw.compile(program(32 * 1024), -1, target="sim:gfx942")(places), places // 2)
    assert "keeps table in global memory" in caplog.text


@needs_lld
@pytest.mark.parametrize(("name", "machine"), [("gfx942", 0x4C), ("gfx950", 0x4F)])
def test_the_binary_is_a_linked_code_object(name, machine):
    binary = tw.compile(product(64, 64, 128), -1, target=f"hip:{name}").get_binary()
    kind, processor = np.frombuffer(binary, "<u2", 2, 16)
    assert binary[:4] == b"\x7fELF" and (kind, processor) == (3, 224)  # A shared object for AMDGPU.
    assert (binary[7], binary[8], binary[48]) == (64, 3, machine)  # The HSA ABI, in its version 5.
    assert b"product_kernel.kd\0" in binary and f"amdgcn-amd-amdhsa--{name}".encode() in binary


def test_a_missing_linker_is_named(monkeypatch):
    monkeypatch.setattr(linker, "find_comgr", lambda: None)
    monkeypatch.setattr(linker, "find_lld", lambda: None)
    with pytest.raises(tw.CompileError, match=r"takes ROCm's comgr or ld\.lld"):
        tw.compile(count, target="hip:gfx942").get_binary()


@needs_lld
def test_a_linker_that_fails_is_quoted(monkeypatch):
    monkeypatch.setattr(linker, "find_comgr", lambda: None)
    with pytest.raises(tw.CompileError, match=r"could not link(?s:.*)kernel\.o"):
        linker.link(b"\x7fELF but no more", "gfx942")


class Comgr:
    """Stands in for the library, and links by reversing the bytes."""

    def __init__(self, version, fails=""):
        self.version, self.fails, self.live, self.calls = version, fails, set(), {}

    def __getattr__(self, symbol):
        name = symbol.removeprefix("amd_comgr_")

        def call(*args):
            self.calls[name] = args
            if name == self.fails:
                return 1
            if re.match("create|action_data_get", name):
                args[-1]._obj.value = max(self.live, default=0) + 1
                self.live.add(args[-1]._obj.value)
            elif re.match("destroy|release", name):
                self.live.remove(args[0].value)
            elif name == "get_version":
                args[0]._obj.value = self.version
            elif name == "get_data":
                args[1]._obj.value = len(self.calls["set_data"][2])
                if args[2]:
                    args[2].raw = self.calls["set_data"][2][::-1]
            return 0

        return call


@pytest.mark.parametrize(("version", "action"), [(2, 9), (3, 7)])
def test_comgr_comes_first_and_everything_is_released(monkeypatch, version, action):
    monkeypatch.setattr(subprocess, "run", None)
    monkeypatch.setattr(linker, "find_comgr", lambda: comgr)
    comgr = Comgr(version)
    assert linker.link(b"a\0bc", "gfx950") == b"cb\0a" and not comgr.live
    assert (comgr.calls["do_action"][0], comgr.calls["action_info_set_isa_name"][1]) == (
        action,
        b"amdgcn-amd-amdhsa--gfx950",
    )
    comgr = Comgr(version, fails="do_action")
    with pytest.raises(tw.CompileError, match="do_action gave status 1"):
        linker.link(b"abc", "gfx950")
    assert not comgr.live
