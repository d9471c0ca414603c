"""The `tilewright` command."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib import import_module

from tilewright import __version__, compat
from tilewright.cli import cache as cache_command
from tilewright.cli import tune
from tilewright.cli.options import add_case_options, positive
from tilewright.compat.gpus import DEFAULT_GPU, GPUS
from tilewright.compat.scripts import run_module, run_script
from tilewright.errors import Error
from tilewright.jit.kernel import JITKernel, kernel_watchers
from tilewright.runtime.cache.saved import SavedKernel
from tilewright.targets.host.signature import Signature


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tilewright", description="A tile-kernel language and compiler.")
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    parser.set_defaults(command=lambda options: parser.print_help())
    commands = parser.add_subparsers(title="commands", dest="name", metavar="command")
    _add_run(commands.add_parser("run", help="run a TileLang script unchanged", allow_abbrev=False))
    _add_explain(commands.add_parser("explain", help="say what the compiler did in a script", allow_abbrev=False))
    _add_bench(commands.add_parser("bench", help="time the operators against the libraries here"), argv is None)
    tune.add_arguments(commands.add_parser("tune", help="tune the operators for this machine", allow_abbrev=False))
    _add_export(commands.add_parser("export", help="make an object file and a C header of a saved kernel"))
    _add_cache(commands.add_parser("cache", help="describe or empty the disk cache"))
    _add_doctor(commands.add_parser("doctor", help="say what this machine has, and how to get what it lacks"))
    options = parser.parse_args(argv)
    try:
        options.command(options)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Error as error:
        sys.exit(f"tilewright {options.name}: {error}")


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a Python program with `tilelang` resolving to Tilewright, and the CPU as its GPU."
    parser.set_defaults(command=_program_runner(parser))


def _add_explain(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a Python program as `run` does, and then explain each kernel that it made."
    parser.add_argument("--json", action="store_true", help="print JSON, and the program's own output to stderr")
    run = _program_runner(parser, "[--json] ")

    def explain(options: argparse.Namespace) -> None:
        kernels: list[JITKernel] = []
        kernel_watchers.append(kernels.append)
        try:
            with redirect_stdout(sys.stderr if options.json else sys.stdout):
                run(options)
        except SystemExit as stop:
            if stop.code:
                raise
        finally:  # A program that fails or exits has still made its kernels.
            kernel_watchers.remove(kernels.append)
            _print_explanations(kernels, options.json)
        if not kernels:
            sys.exit("tilewright explain: the program made no kernel; it must call tw.compile or a @tw.jit function")

    parser.set_defaults(command=explain)


def _add_bench(parser: argparse.ArgumentParser, owns_process: bool) -> None:
    parser.description = "Check each operator against float64, then time it in rounds beside NumPy, PyTorch and SciPy."
    parser.add_argument("operators", nargs="*", help="such as matmul or conv2d; all by default")
    add_case_options(parser)
    parser.add_argument("--rounds", type=positive, default=7, metavar="N", help="rounds for each side (default: 7)")
    parser.add_argument("--json", metavar="FILE", help="write the results as JSON")
    parser.add_argument("--chart", metavar="FILE", help="draw them, as .svg, .png or .pdf")

    def run(options: argparse.Namespace) -> None:
        from tilewright.cli.bench import bench, restart_if_openblas_is_held_back

        if owns_process:
            restart_if_openblas_is_held_back()
        bench(options)

    parser.set_defaults(command=run)


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write OUTPUT.o and OUTPUT.h, which give a C program a saved kernel as a function."
    parser.add_argument("kernel", help="a file that kernel.save wrote")
    parser.add_argument("output", help="such as out/dense, for out/dense.o, out/dense.h and the function dense")
    parser.add_argument("--target", help="cpu, cpu:avx2, cpu:avx512 or cpu:neon (default: the one it was saved with)")

    def run(options: argparse.Namespace) -> None:
        from tilewright.runtime.cpu.exporting import export

        saved = SavedKernel.read(options.kernel, with_code=False)
        export(Signature(saved.function, saved.out_idx), saved.schedule, options.target or saved.target, options.output)

    parser.set_defaults(command=run)


def _add_cache(parser: argparse.ArgumentParser) -> None:
    parser.description = "Describe or empty the folder of compiled kernels, which TILEWRIGHT_CACHE_DIR names."
    parser.add_argument("action", nargs="?", choices=["info", "clear"], default="info", help="default: info")
    parser.set_defaults(command=lambda options: getattr(cache_command, options.action)())


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.description = "List the versions, settings, CPU and GPUs, and run a small kernel. Exit 1 on a fault."
    parser.set_defaults(command=lambda options: sys.exit(import_module("tilewright.cli.doctor").doctor()))


def _print_explanations(kernels: list[JITKernel], as_json: bool) -> None:
    reports = {str(report): report for report in map(JITKernel.explain, kernels)}
    if as_json:
        print(json.dumps([report.to_dict() for report in reports.values()], indent=2, ensure_ascii=False), flush=True)
    elif reports:
        print(*reports, sep="\n\n", flush=True)


def _program_runner(parser: argparse.ArgumentParser, more_usage: str = "") -> Callable[[argparse.Namespace], None]:
    parser.usage = f"%(prog)s [--target TARGET] [--gpu GPU] {more_usage}(script.py | -m module) [args ...]"
    parser.add_argument("--target", help="replaces every kernel's target: cpu, interpret, cuda, sim:sm_80, ...")
    parser.add_argument("--gpu", help=f"what the CPU stands in for: {', '.join(GPUS)} (default: {DEFAULT_GPU})")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and then its own arguments")

    def run(options: argparse.Namespace) -> None:
        words = options.program[1:] if options.program[:1] == ["--"] else options.program
        if not words:
            parser.error("name a script to run")
        if not options.is_module and not os.path.isfile(words[0]):
            parser.error(f"there is no file {words[0]!r}")
        try:
            compat.install(options.target, options.gpu)
        except Error as error:
            parser.error(str(error))
        (run_module if options.is_module else run_script)(words[0], words[1:])

    return run
