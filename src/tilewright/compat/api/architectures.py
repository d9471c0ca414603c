"""`carver.arch`: a device's limits, as scripts read them to size their tiles."""

from __future__ import annotations

from tilewright.compat.api.driver import get_cuda_device_properties, get_registers_per_block
from tilewright.compat.api.targets import Target, generation_of
from tilewright.compat.refusals import refusing
from tilewright.frontend.dtypes import dtype

_MMA_TYPES = {
    ("float16", "float16"): 70,
    ("float16", "float32"): 70,
    ("int8", "int32"): 80,
    ("bfloat16", "float32"): 80,
    ("float8_e4m3fn", "float32"): 89,
    ("float8_e5m2", "float32"): 89,
}
"""The first generation whose tensor cores take these operands and this accumulator."""


@refusing("bandwidth device transaction_size get_avaliable_tensorintrin_shapes")
class TileDevice:
    platform = compute_capability = "unknown"
    sm_version = compute_max_core = warp_size = sm_partition = 0
    smem_cap = max_smem_usage = reg_cap = l2_cache_size_bytes = 0


class CPU(TileDevice):
    platform = "CPU"

    def __init__(self, target: object) -> None:
        self.target = Target(target)


class _Gpu(TileDevice):
    sm_partition = 4

    def __init__(self, target: object) -> None:
        self.target, gpu = Target(target), get_cuda_device_properties()
        self.name, self.compute_capability = gpu.name, f"{gpu.major}{gpu.minor}"
        self.sm_version = generation_of(self.target)
        self.compute_max_core, self.warp_size = gpu.multi_processor_count, gpu.warp_size
        self.smem_cap, self.max_smem_usage = gpu.shared_memory_per_block, 2 * gpu.shared_memory_per_block
        self.reg_cap, self.l2_cache_size_bytes = get_registers_per_block(), gpu.L2_cache_size


class CUDA(_Gpu):
    platform = "CUDA"


class CDNA(_Gpu):
    platform = "CDNA"


def get_arch(target: object = "cuda") -> TileDevice:
    kinds: dict[str, type[CPU | _Gpu]] = {"cuda": CUDA, "hip": CDNA}
    return kinds.get(Target(target).kind, CPU)(target)


def auto_infer_current_arch() -> TileDevice:
    return get_arch("auto")


def check_sm_version(arch: str) -> int:
    return generation_of({"kind": "cuda", "arch": arch}) or -1


def is_cpu_arch(arch: TileDevice) -> bool:
    return arch.platform == "CPU"


def is_cuda_arch(arch: TileDevice) -> bool:
    return arch.platform == "CUDA"


def is_cdna_arch(arch: TileDevice) -> bool:
    return arch.platform == "CDNA"


def is_rdna_arch(arch: TileDevice) -> bool:
    return arch.platform == "RDNA"


def is_metal_arch(arch: TileDevice) -> bool:
    return arch.platform == "METAL"


def is_volta_arch(arch: TileDevice) -> bool:
    return 70 <= arch.sm_version < 80


def is_ampere_arch(arch: TileDevice) -> bool:
    return 80 <= arch.sm_version < 89


def is_ada_arch(arch: TileDevice) -> bool:
    return arch.sm_version == 89


def is_hopper_arch(arch: TileDevice) -> bool:
    return arch.sm_version == 90


def has_mma_support(arch: TileDevice) -> bool:
    return arch.sm_version >= 80


def is_tensorcore_supported_precision(in_dtype: object, accum_dtype: object, arch: TileDevice) -> bool:
    first = _MMA_TYPES.get((dtype(in_dtype), dtype(accum_dtype)))
    return first is not None and arch.sm_version >= first
