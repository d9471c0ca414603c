"""The main loop of the quickstart's program at 4096³, under each instruction order and beside Triton's.

pip install triton && python benchmarks/amdgcn.py  # It needs no GPU.

Counts are for the work of one 128×128×32 step, which on gfx942 is 16 MFMAs of 32×32×8 or 32 of 16×16×16. A switch is a
vector ALU instruction next to a memory instruction, with only scalar ones between. The cycles are a model's estimate.
"""

import re
import sys
import time
from pathlib import Path

import triton
from triton_quickstart import tritons_code

import tilewright as tw
from tilewright.targets.amd.architectures import ARCHITECTURES
from tilewright.targets.amd.generate import modelled_cycles
from tilewright.targets.amd.listing import main_loop, switches, usage

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from quickstart import matmul_relu

SIZE, TILE, WAVES, STAGES = 4096, (128, 128, 32), 4, 2
BY_HAND = [("ds_read", 12), ("mfma", 4), ("valu", 8), ("ds_write", 10), ("vmem", 4), ("mfma", 28)]


def ours(architecture, order):
    program = matmul_relu.get_tir(SIZE, SIZE, SIZE, *TILE, threads=64 * WAVES)
    schedule = tw.Schedule(num_stages=STAGES, instruction_order=order)
    return tw.compile(program, -1, target=f"hip:{architecture}", schedule=schedule).get_kernel_source()


def show(label, architecture, assembly, seconds=None):
    name = re.search(r"\.amdhsa_kernel (\w+)", assembly)[1]
    loop, used = main_loop(assembly, name), usage(assembly, name)
    shapes = [re.search(r"(\d+)x(\d+)x(\d+)", each.name).groups() for each in loop if each.kind == "mfma"]
    steps = sum(int(m) * int(n) * int(k) for m, n, k in shapes) * WAVES / (TILE[0] * TILE[1] * TILE[2])
    cycles = modelled_cycles(loop, ARCHITECTURES[architecture].banks.line, WAVES)
    counts = (f"{count / steps:10.4g}" for count in (switches(loop), len(loop) - len(shapes), cycles))
    print(
        f"{label:14}",
        *counts,
        f"{used.registers:10}",
        f"{used.spilled_bytes:10}",
        f"{seconds:10.2f}" if seconds else "",
    )


def main():
    tw.disable_cache()
    for architecture in ARCHITECTURES:
        print(
            f"{architecture:14}",
            *(f"{title:>10}" for title in ("switches", "others", "cycles", "registers", "spills", "seconds")),
        )
        for order in ("auto", "grouped", "interleaved", "llvm", BY_HAND):
            start = time.process_time()
            assembly = ours(architecture, order)
            show("by hand" if order is BY_HAND else order, architecture, assembly, time.process_time() - start)
        theirs = tritons_code(("hip", architecture, 64), SIZE, TILE, WAVES, STAGES)["amdgcn"]
        show(f"Triton {triton.__version__}", architecture, theirs)


if __name__ == "__main__":
    main()
