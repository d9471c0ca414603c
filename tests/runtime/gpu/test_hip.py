"""What only AMD's runtime can refuse or lack. The stand-in plays each such machine."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from hardware import GPU
from on_gpu import axpy, tensor

import tilewright as tw
from tilewright.runtime.gpu import hip
from tilewright.runtime.gpu.driver import Properties
from tilewright.targets.amd import linker

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU is None or GPU.vendor != "hip", reason="needs AMD's runtime")]


def test_the_prototypes_are_those_of_amds_bindings():
    declared = Path(pytest.importorskip("rocm.bindings.hip").__file__).with_name("cyhip.pxd").read_text()
    by_value = {"int": "c_int", "unsigned int": "c_uint", "size_t": "c_ulong", "unsigned char": "c_ubyte"}
    for symbol, *parameters in hip._FUNCTIONS.values():
        (formals,) = re.findall(rf"^cdef hipError_t {symbol.removesuffix('R0600')}\((.*?)\)", declared, re.MULTILINE)
        theirs = [by_value.get(formal.rpartition(" ")[0], "pointer") for formal in formals.split(",")]
        ours = [getattr(kind, "__name__", "") for kind in parameters]
        assert [name if name in by_value.values() else "pointer" for name in ours] == theirs, symbol


def test_the_properties_are_read_from_the_right_places(machine):
    assert GPU.properties == Properties("Stand-in MI300X", "gfx942", 304, 64 << 10)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"gpus": []}, "finds no GPU"), ({"version": 50731921}, r"runtime is 5\.7, and 6\.0 or later is needed")],
)
def test_an_unusable_runtime(change, attributes, message):
    change(**attributes)
    with pytest.raises(tw.DeviceError, match=message):
        tw.compile(axpy, -1)(tensor(4), 1, tensor(4))


def test_an_unsupported_architecture(change, machine):
    change(gpus=[replace(machine.gpus[0], name="MI250", architecture="gfx90a")])
    with pytest.raises(tw.DeviceError, match=r"hip:0 \(MI250, gfx90a\) is not supported.*gfx942 and gfx950"):
        tw.compile(axpy, target="hip")


def test_another_architectures_code(machine):
    with pytest.raises(tw.DeviceError, match=r"compiled for gfx950, which hip:0 .*gfx942\) cannot run"):
        tw.compile(axpy, -1, target="hip:gfx950")(tensor(4), 1, tensor(4))


def test_a_missing_linker(change, monkeypatch):
    change()
    for finder in ("find_comgr", "find_lld"):
        monkeypatch.setattr(linker, finder, lambda: None)
    with pytest.raises(tw.DeviceError, match=r"comgr or ld\.lld, and neither was found"):
        tw.compile(axpy, -1)(tensor(4), 1, tensor(4))


def test_a_fault_is_reported_by_a_later_call(machine):
    machine.has_faulted = True
    with pytest.raises(tw.KernelError, match=r"faulted on the GPU.*hipErrorIllegalAddress \(700\)"):
        tw.compile(axpy, -1)(tensor(4), 1, tensor(4))
    machine.refusals.clear()
