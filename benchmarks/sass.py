"""The machine code of the quickstart's program at 4096³, beside Triton's for the same tile. It needs no GPU.

pip install triton nvidia-cuda-nvcc && python benchmarks/sass.py

The main loop is the shortest backward branch around matrix instructions. Instructions are counted as they
stand in it, whether or not a warp takes them. Bank conflicts come from simulating one block.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import triton
from triton_quickstart import tritons_code

import tilewright as tw
from tilewright.runtime.gpu import simulated

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from quickstart import matmul_relu

SIZE, TILE, WARPS, STAGES = 4096, (128, 128, 32), 4, 3


def main_loop(cubin):
    """Its instructions, without their predicates."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    instructions, labels = [], {}
    for label, instruction in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(?:@\S+ )?(.*);", text, re.MULTILINE):
        labels[label] = len(instructions)
        instructions += [instruction] * bool(instruction)
    products = [n for n, instruction in enumerate(instructions) if "MMA" in instruction]
    branches = [
        (labels[found[1]], n) for n, line in enumerate(instructions) if (found := re.search(r"`\((\.L\w+)", line))
    ]
    start, end = min((b for b in branches if any(b[0] <= n < b[1] for n in products)), key=lambda b: b[1] - b[0])
    return instructions[start : end + 1]


def bank_conflicts(program, architecture):
    """In the main loop, whose lines run once for each step, and in the whole of one block."""
    found, simulate = [], simulated.launch
    with mock.patch.object(simulated, "launch", lambda *a, **k: found.append(simulate(*a, **k | {"grid": 1}))):
        tw.compile(program, -1, target=f"sim:{architecture}")(*np.zeros((2, SIZE, SIZE), np.float16))
    conflicts, runs = found[0].bank_conflicts_by_line, found[0].executed_by_line
    return sum(count for line, count in conflicts.items() if runs[line] >= SIZE // TILE[2]), conflicts.total()


def main():
    print(f"Triton {triton.__version__}")
    for architecture, capability in (("sm_80", 80), ("sm_90a", 90)):
        start = time.perf_counter()
        program = matmul_relu.get_tir(SIZE, SIZE, SIZE, *TILE)
        kernel = tw.compile(program, -1, target=f"cuda:{architecture}")
        seconds, (figures,) = time.perf_counter() - start, kernel.explain().to_dict()["launches"]
        print(f"\n{architecture}: Python to PTX in {seconds:.2f} s")
        print("  {registers} registers, {spilled_bytes} bytes spilled, {shared_bytes} bytes shared".format(**figures))
        print("  bank conflicts: {} in the main loop, {} in all".format(*bank_conflicts(program, architecture)))
        rates, theirs = [], tritons_code(("cuda", capability, 32), SIZE, TILE, WARPS, STAGES)["cubin"]
        for name, cubin in (("Tilewright", kernel.get_binary()), ("Triton", theirs)):
            loop = main_loop(cubin)
            products = [instruction.split(".")[0] for instruction in loop if "MMA" in instruction]
            rates.append(len(loop) / len(products))
            print(f"  {name:10} {len(loop):3} instructions for {len(products)} {products[0]}")
        print(f"  {rates[0] / rates[1]:.2f}× Triton's instructions for each matrix instruction")


if __name__ == "__main__":
    main()
