"""PyTorch and TileLang's helpers describe one GPU. test_command.py runs this file for each `--gpu`."""

import os

import pytest
import tilelang
import tilelang.testing
import torch
from tilelang.carver import arch
from tilelang.contrib import nvcc, rocm
from tilelang.language.fp8 import determine_torch_fp8_type
from tilelang.utils import device, target

import tilewright as tw
from tilewright.compat.device import stands_in_for_gpu

pytestmark = pytest.mark.skipif(not stands_in_for_gpu(), reason="PyTorch has a GPU")

GPU = "mi300x" if os.environ.get("TILEWRIGHT_FORCED_TARGET") else os.environ.get("TILEWRIGHT_GPU", "h100")
IS_AMD = GPU == "mi300x"
# From the vendors' data sheets: the capability, multiprocessors, GB of memory, and KiB that a block can share.
CAPABILITY, MULTIPROCESSORS, MEMORY, SHARED, ARCHITECTURE = {
    "h100": ((9, 0), 132, 80, 227, "sm_90a"),
    "a100": ((8, 0), 108, 80, 163, "sm_80"),
    "b200": ((10, 0), 148, 180, 227, "sm_100a"),
    "mi300x": ((9, 4), 304, 192, 64, "gfx942"),
}[GPU]


def test_pytorch():
    found = torch.cuda.get_device_properties(torch.ones(1, device="cuda").device)
    assert GPU.upper() in found.name == torch.cuda.get_device_name()
    assert (found.major, found.minor) == torch.cuda.get_device_capability(0) == CAPABILITY
    assert (found.multi_processor_count, found.shared_memory_per_block_optin) == (MULTIPROCESSORS, SHARED << 10)
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == found.total_memory == pytest.approx(MEMORY << 30, rel=0.02)
    assert torch.cuda.get_arch_list() == [ARCHITECTURE.removesuffix("a")]
    assert (torch.version.cuda is None, torch.version.hip is not None, found.warp_size == 64) == (IS_AMD,) * 3
    assert found.gcnArchName.startswith("gfx942") == IS_AMD


def test_the_drivers_helpers():
    found = arch.auto_infer_current_arch()
    assert (
        arch.driver.get_num_sms() == arch.driver.get_device_attribute(16) == found.compute_max_core == MULTIPROCESSORS
    )
    assert arch.driver.get_device_name() == found.name == torch.cuda.get_device_name()
    assert arch.driver.get_shared_memory_per_block(format="kb") == found.smem_cap >> 10 == (64 if IS_AMD else 48)
    assert arch.driver.get_max_dynamic_shared_size_bytes(0, "kb") == SHARED + (not IS_AMD)
    assert device.get_max_dynamic_shared_memory() == SHARED << 10 and device.IS_CUDA
    assert torch.zeros(1, device=device.get_current_device()).is_cuda
    verdicts = arch.is_ampere_arch(found), arch.is_hopper_arch(found), arch.is_cdna_arch(found)
    assert verdicts == (GPU == "a100", GPU == "h100", IS_AMD)
    assert arch.is_tensorcore_supported_precision("float8_e4m3", "float", found) == (GPU in ("h100", "b200"))
    with pytest.raises(tw.ArgumentError, match="device attribute 999"):
        arch.driver.get_device_attribute(999)


def test_targets():
    found = target.determine_target("auto", return_object=True)
    assert found.kind.name == target.determine_target() == ("hip" if IS_AMD else "cuda")
    assert found.attrs["mcpu" if IS_AMD else "arch"] == ARCHITECTURE
    verdicts = target.target_is_ampere(found), target.target_is_hopper(found), target.target_is_cdna(found)
    assert verdicts == (GPU == "a100", GPU == "h100", IS_AMD)
    assert nvcc.have_tma(found) == target.target_has_bulk_copy(found) == (GPU in ("h100", "b200"))
    assert target.target_get_warp_size(found) == torch.cuda.get_device_properties(0).warp_size
    assert determine_torch_fp8_type() == (torch.float8_e4m3fnuz if IS_AMD else torch.float8_e4m3fn)
    with tilelang.tvm.target.Target("cuda -arch=sm_86"):
        assert nvcc.get_target_compute_version() == "8.6"


def test_compute_versions():
    if IS_AMD:
        assert rocm.get_rocm_arch() == ARCHITECTURE and rocm.have_matrixcore()
        with pytest.raises(tw.DeviceError, match="no NVIDIA GPU"):
            nvcc.get_target_compute_version()
    else:
        version = nvcc.get_target_compute_version()
        assert nvcc.parse_compute_version(version) == CAPABILITY and version == "{}.{}".format(*CAPABILITY)
        assert f"sm_{nvcc.get_target_arch(version)}" == ARCHITECTURE
        assert nvcc.have_bf16(version) and nvcc.have_fp8(version) == (GPU != "a100")


def test_requirements():
    def runs(decorate):
        def test(): ...

        return not hasattr(decorate(test), "pytestmark")

    testing = tilelang.testing
    assert runs(testing.requires_cuda) == runs(tw.testing.requires_cuda) == (not IS_AMD)
    assert runs(testing.requires_rocm()) == runs(testing.requires_cdna) == runs(tw.testing.requires_rocm) == IS_AMD
    assert runs(testing.requires_cuda_compute_version_eq(9, 0)) == (GPU == "h100")
    assert runs(testing.requires_cuda_or_cdna) and not runs(testing.requires_gfx950)
    assert [mark.name for mark in testing.requires_cuda.marks()] == ["skip"] * IS_AMD
