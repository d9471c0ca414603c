"""Wraps a few lines of PTX in a kernel."""

import numpy as np
import pytest

import tilewright as tw

_KERNEL = """.version 8.7
.target {target}
.address_size 64
{module}
.visible .entry snippet({parameters}) {{
.reg .pred %p<10>; .reg .b16 %h<10>; .reg .b32 %r<140>, %t, %s, %mine; .reg .b64 %d<10>, %a<8>, %own<8>, %wide;
.shared .align 1024 .b8 tile[{shared}];
mov.u32 %t, %tid.x; mov.u32 %s, tile; mad.lo.u32 %mine, %t, 4, %s; mul.wide.u32 %wide, %t, 4;
{pointers}
{body}
}}
"""


def kernel(body, arrays, module="", target="sm_90a", shared=4096):
    """The body finds its thread's number in %t, array i at %ai and the thread's word of it at %owni, and a shared tile
    at %s with the thread's word of that at %mine."""
    parameters = ", ".join(f".param .u64 array{i}" for i in range(arrays))
    pointers = " ".join(f"ld.param.u64 %a{i}, [array{i}]; add.u64 %own{i}, %a{i}, %wide;" for i in range(arrays))
    return _KERNEL.format(**locals())


def run(body, *arrays, threads=64, blocks=1, **options):
    return tw.sim.run_ptx(kernel(body, len(arrays), **options), grid=blocks, block=threads, args=list(arrays))


def results(body, *arrays, threads=64, **options):
    """What each thread leaves in %r0. Other arrays are numbered from 1."""
    out = np.zeros(threads, np.uint32)
    run(body + "\nst.global.b32 [%own0], %r0;", out, *arrays, threads=threads, **options)
    return out.tolist()


def faults(pattern, body, *arrays, **options):
    """The error must match, and name the line that is marked `// here`."""
    with pytest.raises(tw.KernelError, match=pattern) as caught:
        results(body, *arrays, **options)
    lines = kernel(body, 1, options.get("module", "")).split("\n")
    (number,) = (number for number, line in enumerate(lines, 1) if "// here" in line)
    assert f"PTX line {number}: " in str(caught.value)
    return str(caught.value)


def evaluate(instruction, result, *operands):
    """Runs `opcode d, a, b, ...` with a thread for each element. `result` is a dtype; booleans are predicates."""
    lines, names = [], []
    for i, array in enumerate(arrays := [np.zeros(len(operands[0]), result), *operands]):
        bits = 8 * array.itemsize
        names.append(f"%p{i}" if array.dtype == bool else {8: "%h", 16: "%h", 32: "%r", 64: "%d"}[bits] + str(i))
        lines.append(f"mad.wide.u32 %own{i}, %t, {array.itemsize}, %a{i};")
        if i and array.dtype == bool:
            lines.append(f"ld.global.u8 %h{i}, [%own{i}]; setp.ne.u16 %p{i}, %h{i}, 0;")
        elif i:
            lines.append(f"ld.global.b{bits} {names[i]}, [%own{i}];")
    lines.append(instruction.format(*names) if "{" in instruction else f"{instruction} {', '.join(names)};")
    if arrays[0].dtype == bool:
        lines.append("selp.b16 %h0, 1, 0, %p0;")
    lines.append(f"st.global.b{8 * arrays[0].itemsize} [%own0], {names[0].replace('%p', '%h')};")
    run("\n".join(lines), *arrays, threads=len(arrays[0]))
    return arrays[0]
