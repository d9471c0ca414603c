"""Counts of machine code, beside Triton's for the same work and tiles. These are not timings, and need no GPU.

    pip install ".[counts]"
    python benchmarks/counts.py                                    # Every row, for every GPU.
    python benchmarks/counts.py attention --gpus sm_90a --loops    # One row, with its loops.
    python benchmarks/counts.py quickstart --gpus gfx942 --schedule '{"instruction_order": "grouped"}'

A line is one launch. *Loop* is the instructions that stand in its main loop, whether or not a warp takes them: the
innermost loop of matrix instructions that has the fewest for their work, or else the one that loads the most.
*For each* divides them by a thread's work. *Other loops* are the rest of that kind, such as a masked one. *Producer* is
a loop that only loads. *Barriers* are the main loop's, mbarriers aside. *Waits* are for wgmma: one for each means
that ptxas has serialised them. *Registers* are those at the launch, before any `setmaxnreg`, and *Spills* a thread's
bytes of stack. *Switches*, on AMD, are vector ALU instructions next to memory instructions in a loop of MFMAs.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
import triton
import triton_peers
from machine_code import working_loops
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import Autotuner, JITFunction
from triton.runtime.jit import mangle_type

import tilewright as tw
import tilewright.language as T
from tilewright import ops
from tilewright.ir.schedule import changed_schedule
from tilewright.ops import dispatch
from tilewright.ops.tiles import Tile
from tilewright.runtime.gpu.simulated import SimulatedDevice
from tilewright.targets.amd import listing
from tilewright.targets.nvidia import ptxas

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from convolution import convolution
from flash_attention import flash_attention
from flash_attention_backward import attention_backward
from quickstart import matmul_relu

GPUS = {"sm_80": ("cuda", 80, 32), "sm_90a": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
MORE_GPUS = {"gfx950": ("hip", "gfx950", 64)}
HEADER = (
    "Side | Loop | Matrix | For each | Other loops | Producer | Barriers | Waits | Switches | Registers | Spills | Grid"
)


@dataclass
class Launch:
    code: str
    registers: int
    spilled_bytes: int
    blocks: int
    threads: int
    switches: int | None = None


def nvidia_launch(cubin, name, blocks, threads):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    code = text.partition(f"\n.text.{name}:")[2].partition("\n//-----")[0]
    registers, stack = re.search(rf"Function {name}:\s+REG:(\d+) STACK:(\d+)", usage).groups()
    return Launch(code, int(registers), int(stack), blocks, threads)


def amd_launch(assembly, name, blocks, threads):
    used, code = listing.usage(assembly, name), assembly.partition(f"\n{name}:")[2].partition(".Lfunc_end")[0]
    return Launch(
        code, used.registers, used.spilled_bytes, blocks, threads, listing.switches(listing.main_loop(assembly, name))
    )


def our_launches(call, gpu, schedule):
    """Those that `call` makes on the simulated GPU, which runs none of them, and the tile if an operator chose one."""
    launches, tiles = [], []

    def note_launch(device, program, kernel, blocks, arguments):
        if gpu.startswith("sm"):
            launches.append(
                nvidia_launch(ptxas.assemble(program.assembly, gpu).cubin, kernel.name, blocks, kernel.threads)
            )
        else:
            launches.append(amd_launch(program.assembly, kernel.name, blocks, kernel.threads))

    def note_tile(program, parameters, target, own, compiled=dispatch.compiled):
        tiles.extend(each for each in parameters if isinstance(each, Tile))
        return compiled(program, parameters, target, changed_schedule(own, schedule))

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(dispatch, "compiled", note_tile))
        for device in SimulatedDevice.__subclasses__():
            patches.enter_context(mock.patch.object(device, "launch", note_launch))
        call(f"sim:{gpu}", schedule)
    return launches, next(iter(tiles), None)


def tritons_launches(call, gpu, tile, uses_tma):
    """Compiled with the promises that Triton's launcher makes for aligned tensors of under 2 GB."""
    launches, target = [], GPUTarget(*(GPUS | MORE_GPUS)[gpu])
    sizes = {"BM": tile.rows, "BN": tile.columns, "BK": tile.depth, "TMA": uses_tma}
    options = {"num_warps": tile.threads // target.warp_size, "num_stages": tile.stages}

    def compile_only(function, *args, grid, warmup):
        values = sizes | dict(zip(function.arg_names, args, strict=False))
        constants = {param.name: values[param.name] for param in function.params if param.is_constexpr}
        types = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in function.arg_names}
        promises = {
            (n,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (kind[0] == "*" and target.backend == "hip")]
            for n, (name, kind) in enumerate(types.items())
            if kind[0] == "*" or (kind == "i32" and values[name] % 16 == 0)
        }
        kernel = triton.compile(ASTSource(function, types, constants, promises), target, options)
        shape = kernel.name, math.prod(grid(values)), kernel.metadata.num_warps * target.warp_size
        is_amd = target.backend == "hip"
        launches.append(
            amd_launch(kernel.asm["amdgcn"], *shape) if is_amd else nvidia_launch(kernel.asm["cubin"], *shape)
        )

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(Autotuner, "run", lambda self, *args, **named: self.fn.run(*args, **named)),
    ):
        call()
    return launches


@dataclass
class Row:
    """`ours` takes a target and changes to the schedule. Triton gets `tile`, or else the operator's."""

    about: str
    ours: Callable
    theirs: Callable
    tile: Tile | None = None
    has_tma: bool = True
    head_dim: int = 0
    """Of attention, whose work is counted in scores."""


def empty(*shapes, dtype=torch.float16):
    return [torch.empty(shape, dtype=dtype) for shape in shapes]


def operator(function, *args, **options):
    return lambda target, _: function(*args, **options, target=target)


def example(program, *args, stages=None):
    """The program's parameters that get no argument are its outputs."""
    outputs = list(range(len(args), len(program.function.params)))

    def call(target, changes):
        schedule = changed_schedule(tw.Schedule(num_stages=stages), changes)
        tw.compile(program, outputs, target=target, schedule=schedule)(*args)

    return call


def plain_gemv(n, k, rows=4, depth=1024):
    @T.prim_func
    def kernel(W: T.Tensor((n, k), T.float16), X: T.Tensor(k, T.float16), Y: T.Tensor(n, T.float16)):
        with T.Kernel(n // rows, threads=128) as bx:
            partial_sums, sums = T.alloc_fragment((rows, depth), T.float32), T.alloc_fragment(rows, T.float32)
            T.clear(partial_sums)
            for step in T.serial(k // depth):
                for i, j in T.Parallel(rows, depth):
                    partial_sums[i, j] += T.float32(W[bx * rows + i, step * depth + j]) * X[step * depth + j]
            T.reduce_sum(partial_sums, sums, dim=1)
            T.copy(sums, Y[bx * rows])

    return kernel


@cache
def rows(gpu):
    square, bytes_ = empty((4096, 4096), (4096, 4096)), empty((4096, 4096), (4096, 4096), dtype=torch.int8)
    heads, tokens = empty(*[(4, 16, 4096, 128)] * 5), empty(*[(4, 4096, 16, 64)] * 5)
    narrow_heads, (lse, dq) = (
        empty(*[(4, 16, 4096, 64)] * 5),
        empty((4, 16, 4096), tokens[0].shape, dtype=torch.float32),
    )
    image, (matrix, vector, few_rows) = (
        empty((64, 14, 14, 256), (3, 3, 256, 256)),
        empty((16384,) * 2, 16384, (1, 16384)),
    )
    threads, stages = (256, 2) if gpu.startswith("gfx") else (128, 3)
    return {
        "matmul": Row("ops.matmul, 4096³", operator(ops.matmul, *square), partial(triton_peers.matmul, *square)),
        "matmul-int8": Row(
            "ops.matmul, 4096³, row-major int8", operator(ops.matmul, *bytes_), partial(triton_peers.matmul, *bytes_)
        ),
        "quickstart": Row(
            "examples/quickstart.py, 4096³",
            example(matmul_relu.get_tir(4096, 4096, 4096, threads=threads), *square, stages=stages),
            partial(triton_peers.matmul, *square),
            Tile(128, 128, 32, threads, stages),
        ),
        "attention": Row(
            "ops.attention, causal, 4×16 heads of 4096×128",
            operator(ops.attention, *heads[:3], causal=True),
            partial(triton_peers.attention, *heads[:3], True),
            Tile(128, 128, 128, 256, 3 if gpu == "sm_90a" else 2),
            head_dim=128,
        ),
        "attention-example": Row(
            "examples/flash_attention.py, causal, 4×16 heads of 4096×64",
            example(flash_attention.get_tir(4, 16, 4096, 64, True), *tokens[:3]),
            partial(triton_peers.attention, *narrow_heads[:3], True),
            Tile(64, 64, 64),
            head_dim=64,
        ),
        "backward": Row(
            "ops.attention_backward, causal, 4×16 heads of 4096×128",
            operator(ops.attention_backward, *heads[:4], causal=True, result=heads[4], lse=lse),
            partial(triton_peers.attention_backward, *heads, lse, True),
            head_dim=128,
        ),
        "backward-example": Row(
            "examples/flash_attention_backward.py, 4×16 heads of 4096×64",
            example(attention_backward.get_tir(4, 16, 4096, 64), *tokens[:4], lse, tokens[4], dq),
            partial(triton_peers.attention_backward, *narrow_heads, lse, True),
            Tile(64, 64, 64),
            head_dim=64,
        ),
        "conv2d": Row(
            "ops.conv2d, 64×14²×256 → 256, 3²",
            operator(ops.conv2d, *image, padding=1),
            partial(triton_peers.conv2d, *image, 1),
            has_tma=False,
        ),
        "conv2d-example": Row(
            "examples/convolution.py, 64×14²×256 → 256, 3²",
            example(convolution(64, 14, 14, 256, 256, 3, 1, 1, 1), *image, stages=stages),
            partial(triton_peers.conv2d, *image, 1),
            Tile(64, 64, 32, stages=stages),
            has_tma=False,
        ),
        "gemv": Row(
            "ops.matmul, a vector by 16384²",
            operator(ops.matmul, vector, matrix),
            partial(triton_peers.matmul, few_rows, matrix),
        ),
        "gemv-plain": Row(
            "a serial loop, 16384² by a vector",
            example(plain_gemv(16384, 16384), matrix, vector),
            partial(triton_peers.gemv, matrix, vector),
            Tile(4, 1, 1024, stages=1),
            has_tma=False,
        ),
    }


def work(loop, row):
    """How many units of work a thread does in an iteration, and the unit."""
    if not loop.multiply_adds:
        return loop.loaded_bytes / 16, "16 bytes"
    if row.head_dim and (exponentials := len(loop.of_kind("exponential"))):
        # Each GEMM takes a head's dim of multiply-adds for a score, and a score takes one exponential, with few more.
        gemms = round(loop.multiply_adds / row.head_dim / exponentials)
        return loop.multiply_adds / row.head_dim / gemms, f"score of {gemms} GEMMs"
    return loop.multiply_adds / 1024, "1,024 multiply-adds"


def cells(launch, row):
    """None for a launch with no loop that works. The loops come with them."""
    multiplying, loading = working_loops(launch.code)
    ranked = sorted(multiplying, key=lambda loop: len(loop) / loop.multiply_adds)
    main, *others = ranked or sorted(loading, key=lambda loop: -loop.loaded_bytes) or [None]
    if main is None:
        return None
    producers, (units, unit) = loading if multiplying and not main.of_kind("load") else [], work(main, row)
    counts = [
        len(main),
        len(main.of_kind("matrix")) or f"none; {len(main.of_kind('load'))} loads",
        f"{len(main) / units:.1f} / {unit}",
        *(", ".join(str(len(loop)) for loop in loops) for loops in (others, producers)),
        len(main.of_kind("barrier")),
        len(main.of_kind("wgmma_wait")) or "",
        launch.switches or "",
    ]
    return [*counts, launch.registers, launch.spilled_bytes, f"{launch.blocks}×{launch.threads}"], [main, *producers]


def compare(name, row, gpu, schedule, shows_loops):
    ours, chosen = our_launches(row.ours, gpu, schedule)
    tile = row.tile or chosen
    sides = {"Tilewright": ours, "Triton": tritons_launches(row.theirs, gpu, tile, False)}
    if gpu == "sm_90a" and row.has_tma:
        sides["Triton, TMA"] = tritons_launches(row.theirs, gpu, tile, True)
    print(f"\n{name} on {gpu}: {row.about}. Triton has {tile}\n")
    print(f"| {HEADER} |\n" + "|---" * len(HEADER.split("|")) + "|")
    listings = []
    for side, launches in sides.items():
        for counts, loops in [*filter(None, (cells(launch, row) for launch in launches))] or [(["no loop"], [])]:
            print("|", " | ".join(map(str, [side, *counts])), "|", flush=True)
            listings += [f"\n{side}:\n" + "\n".join(f"    {each}" for each in loop.instructions) for loop in loops]
    if shows_loops:
        print(*listings, sep="\n")


def main():
    names = list(rows("sm_80"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--gpus", nargs="+", choices=[*GPUS, *MORE_GPUS], default=list(GPUS))
    parser.add_argument("--loops", action="store_true", help="print each main loop, and its producer's")
    parser.add_argument("--schedule", type=json.loads, help="options of tw.Schedule for Tilewright's side, in JSON")
    options = parser.parse_args()
    for name in set(options.rows) - set(names):
        parser.error(f"there is no row {name!r}")
    warnings.filterwarnings("ignore", module="triton")
    print(f"Counts of instructions, not timings. Tilewright {tw.__version__}, Triton {triton.__version__}")
    for name in options.rows or names:
        for gpu in options.gpus:
            compare(name, rows(gpu)[name], gpu, options.schedule, options.loops)


if __name__ == "__main__":
    main()
