"""Wraps a few lines of assembly, or of LLVM IR, in a kernel."""

import llvmlite.binding as llvm
import numpy as np
import pytest

import tilewright as tw
from tilewright.targets.llvm.backend import target_machine
from tilewright.targets.llvm.machine import Machine

_KERNEL = """.amdgcn_target "amdgcn-amd-amdhsa--{target}"
snippet:
s_load_dwordx4 s[4:7], s[0:1], 0
v_lshlrev_b32 v1, 2, v0
s_waitcnt lgkmcnt(0)
{body}
global_store_dword v1, v2, s[4:5]
s_endpgm
.rodata
.amdhsa_kernel snippet
.amdhsa_group_segment_fixed_size 32768
.amdhsa_private_segment_fixed_size 16
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_float_denorm_mode_32 3
.amdhsa_next_free_vgpr 128
.amdhsa_next_free_sgpr 32
.amdhsa_accum_offset 64
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.kernels:
  - .name: snippet
    .args:
      - .offset: 0
        .size: 8
        .value_kind: global_buffer
      - .offset: 8
        .size: 8
        .value_kind: global_buffer
.end_amdgpu_metadata
"""


def kernel(body, target="gfx942"):
    """The body, in which `|>` separates lines, finds its thread's number in v0, four times that in v1, and an array's
    address in s[6:7]."""
    return _KERNEL.format(body=body.replace("|>", "\n"), target=target)


def run(body, array=None, threads=64, **options):
    """What each thread leaves in v2, and the statistics."""
    out = np.zeros(threads, np.uint32)
    statistics = tw.sim.run_amdgcn(kernel(body, **options), grid=1, block=threads, args=[out, array])
    return out.tolist(), statistics


def results(body, array=None, **options):
    return run(body, array, **options)[0]


def faults(pattern, body, array=None, **options):
    """The error must match, and name the line that is marked `; here`."""
    with pytest.raises(tw.KernelError, match=pattern) as caught:
        run(body, array, **options)
    (number,) = (number for number, line in enumerate(kernel(body).split("\n"), 1) if "; here" in line)
    assert f"AMDGCN line {number}: " in str(caught.value)


def compiled(parameters, body, module="", target="gfx942", attributes=""):
    """LLVM's assembly for a kernel that finds its thread's number in %t. `global*` and `lds*` are pointer types."""
    text = f"""{module}
    define amdgpu_kernel void @kernel({parameters}) {attributes} {{
    entry:
      %t = call i32 @llvm.amdgcn.workitem.id.x()
      {body}
      ret void
    }}"""
    text = text.replace("global*", "ptr addrspace(1)").replace("lds*", "ptr addrspace(3)").replace("|>", "\n")
    return target_machine(Machine("amdgcn-amd-amdhsa", target, "")).emit_assembly(llvm.parse_assembly(text))
