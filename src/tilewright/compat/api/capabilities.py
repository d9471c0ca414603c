"""What `contrib.nvcc` and `contrib.rocm` say of a GPU. A compute version is text such as "9.0"."""

from __future__ import annotations

import re

from tilewright.compat.api.targets import Target, generation_of, target_get_mcpu, target_is_hopper
from tilewright.compat.device import stands_in_for_gpu
from tilewright.compat.gpus import TOOLKITS
from tilewright.errors import ArgumentError, DeviceError

is_hopper = target_is_hopper


def get_target_compute_version(target: object = None) -> str:
    if not (generation := generation_of(target)):
        raise DeviceError(
            f"the target {Target(target)} is no NVIDIA GPU, so it has no compute version",
            'Choose one with `--gpu`, or name one as in {"kind": "cuda", "arch": "sm_90"}.',
        )
    return "{}.{}".format(*divmod(generation, 10))


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    if not (found := re.match(r"(\d+)\.(\d+)", str(compute_version))):
        raise ArgumentError(f'`compute_version`: expected text such as "9.0", got {compute_version!r}')
    return int(found[1]), int(found[2])


def get_target_arch(compute_version: str | tuple[int, int]) -> str:
    major, minor = parse_compute_version(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}{'a' if major >= 9 else ''}"


def get_target_arch_and_code(target: object = None) -> tuple[str, object]:
    get_target_compute_version(target)
    options = Target(target).attrs
    return options["arch"].removeprefix("sm_"), options.get("code")


def get_cuda_version(cuda_path: object = None) -> tuple[int, ...]:
    """That which PyTorch reports, as Tilewright needs no toolkit."""
    import torch

    version = TOOLKITS["cuda"] if stands_in_for_gpu() else torch.version.cuda
    if version is None:
        raise DeviceError("this PyTorch is not built for CUDA, so there is no version of it")
    return (*parse_compute_version(version), 0)


def have_fp16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (5, 3)


def have_int8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (6, 0)


def have_bf16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 0)


def have_fp8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 9)


def have_tensorcore(compute_version: str | None = None, target: object = None) -> bool:
    return parse_compute_version(compute_version) >= (7, 0) if compute_version else generation_of(target) >= 70


def have_tma(target: object) -> bool:
    return generation_of(target) >= 90


have_mbarrier = have_pdl = have_tma


def have_cudagraph() -> bool:
    return generation_of(None) > 0 and not stands_in_for_gpu()


def get_rocm_arch(rocm_path: object = None) -> str:
    if not (name := target_get_mcpu(None)):
        raise DeviceError("there is no AMD GPU", "Let the CPU stand in for one with `--gpu mi300x`.")
    return name


def have_matrixcore(compute_version: str | None = None) -> bool:
    return parse_compute_version(compute_version)[0] >= 8 if compute_version else target_get_mcpu(None) is not None
