"""Cache operators, atomics, fast math and the PTX version."""

import re

import numpy as np
import pytest
from gpus import executed, product, remarks, simulate
from helpers import assert_same, elementwise, noise, whole
from programs import add

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.target import TARGETS
from tilewright.targets.nvidia import ptxas
from tilewright.targets.nvidia.architectures import ARCHITECTURES
from tilewright.targets.nvidia.ptxas import Assembled


@pytest.mark.parametrize(("load", "store"), [("ca", "cg"), ("cg", "cs"), ("cs", "ca")])
def test_cache_operators_reach_scalar_and_vector_accesses(load, store):
    schedule = tw.Schedule(load_cache=load, store_cache=store)
    kernel, (a, b) = tw.compile(add(511, block=512), -1, target="sim:sm_80", schedule=schedule), whole((2, 511))
    c, statistics = simulate(kernel, a, b)
    assert_same(c, a + b)
    stores = "st.global" + f".{store}" * (store != "ca")
    accesses = {name for name in statistics.executed_by_opcode if ".global" in name}
    assert accesses == {f"{name}{width}.b32" for name in (f"ld.global.{load}", stores) for width in ("", ".v4")}
    assert kernel.get_binary().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("policy", "depth", "expected"),
    [
        ("ca", 64, "ca.shared.global"),
        ("cg", 64, "cg.shared.global"),
        ("cg", 60, "ca.shared.global"),
        ("cs", 64, "cg.shared.global.L2::cache_hint"),
    ],
)
def test_cache_operators_reach_asynchronous_copies(nvidia, policy, depth, expected):
    program = product(16, 8, depth, (16, 8, 32), ("float16",) * 2, flips=(False, True), threads=32)
    kernel = tw.compile(program, -1, target=nvidia, schedule=tw.Schedule(load_cache=policy))
    a, b = whole((16, depth), "float16"), whole((8, depth), "float16", 1)
    c, statistics = simulate(kernel, a, b)
    assert_same(c, a.astype("f") @ b.T.astype("f"))
    assert {name for name in statistics.executed_by_opcode if ".global" in name and "st." not in name} == {
        f"cp.async.{expected}"
    }
    assert any("only a copy of 16 bytes" in text for text in remarks(kernel, "cache")) == (depth == 60)


@pytest.mark.parametrize(
    ("dtype", "ampere", "hopper"), [("float32", "f32", "v4.f32"), ("float16", "f16x2", "v4.f16x2")]
)
def test_neighbouring_atomic_additions_go_together(nvidia, dtype, ampere, hopper):
    @T.prim_func
    def kernel(X: T.Tensor((3, 1024), dtype), Out: T.Tensor(1021, dtype)):
        with T.Kernel(3) as b:
            for i in T.Parallel(1024):
                T.atomic_add(Out[i], X[b, i])

    x, out = whole((3, 1024), dtype), np.ones(1021, dtype)
    _, statistics = simulate(tw.compile(kernel, target=nvidia), x, out)
    assert_same(out, x.sum(0)[:1021] + 1)
    assert executed(statistics, rf"red.*add(.noftz)?.{hopper if '90a' in nvidia else ampere}$")


@pytest.mark.parametrize("is_fast", [False, True])
def test_only_fast_math_approximates_more_than_the_exponential(is_fast):
    def formula(a, b):
        return T.exp(a) * T.rsqrt(b) - T.tanh(a) / T.log(b + 2)

    program, a, b = elementwise(formula, noise(64), abs(noise(64, seed=1)))
    kernel = tw.compile(program, -1, target="sim:sm_80", pass_configs={tw.PassConfigKey.TL_ENABLE_FAST_MATH: is_fast})
    found, statistics = simulate(kernel, a, b)
    expected = np.exp(a) / np.sqrt(b) - np.tanh(a) / np.log(b + 2)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-3 if is_fast else 1e-6)
    assert executed(statistics, r"\w+\.(approx|full)") == (5 if is_fast else 1) * 2
    assert kernel.get_binary().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("architecture", "dtype", "version"),
    [("sm_80", "float16", 7.0), ("sm_89", "float16", 7.8), ("sm_89", "float8_e5m2", 8.4), ("sm_90a", "float16", 8.0)],
)
def test_the_ptx_version_is_the_lowest_that_ptxas_takes(architecture, dtype, version):
    program = product(64, 8, 64, (64, 8, 32), (dtype, dtype), flips=(False, True))
    source = tw.compile(program, -1, target=f"cuda:{architecture}").get_kernel_source()
    assert f".version {version}\n" in source and ptxas.assemble(source, architecture).cubin
    earlier = {7.0: 6.5, 7.8: 7.7, 8.0: 7.8, 8.4: 8.3}[version]
    with pytest.raises(tw.CompileError, match="ptxas failed"):
        ptxas.assemble(re.sub(r"\.version \S+", f".version {earlier}", source), architecture)


def test_every_architecture_is_a_target_that_ptxas_knows():
    assert {name.removeprefix("cuda:") for name in TARGETS if name.startswith("cuda:")} == set(ARCHITECTURES)
    for name in ARCHITECTURES:
        assert tw.compile(add(64), target=f"cuda:{name}").get_binary().startswith(b"\x7fELF")


def test_without_ptxas_there_is_ptx_but_no_cubin(monkeypatch):
    monkeypatch.setattr(ptxas, "find_ptxas", lambda: None)
    kernel = tw.compile(add(77), target="cuda:sm_80", schedule=tw.Schedule(instruction_order="grouped"))
    assert ".target sm_80" in kernel.get_kernel_source() and "ptx_kernel" in kernel.get_kernel_source(stage="llvm")
    assert "not installed" in remarks(kernel, "registers")[0] and "instruction_order" in remarks(kernel, "ignored")[0]
    with pytest.raises(tw.CompileError, match="pip install nvidia-cuda-nvcc"):
        kernel.get_binary()


def test_wide_accesses_to_shared_memory_need_no_later_version():
    source = tw.compile(product(64, 64, 64, dtypes=("float32",) * 2), -1, target="cuda:sm_80").get_kernel_source()
    assert "ld.shared.v4" in source and ".version 7.0\n" in source


def test_the_assemblers_complaint_is_found_for_its_own_kernel():
    log = "ptxas info : (C7511) Potential Performance Loss: wgmma are serialized in the function 'second' in line 9"
    assembled = Assembled(b"", log)
    assert assembled.complaint("second") == "ptxas says: wgmma are serialized" and not assembled.complaint("sec")
