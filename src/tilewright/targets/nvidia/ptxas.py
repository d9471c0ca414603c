"""NVIDIA's assembler. Compiling and running need only PTX; this gives a cubin and the figures for `explain()`."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from tilewright.errors import CompileError


@dataclass(frozen=True)
class Assembled:
    cubin: bytes
    log: str

    def usage(self, entry: str) -> tuple[int, int]:
        """A kernel's registers, and the bytes that it spills."""
        found = re.search(
            rf"properties for {entry}\n.*?(\d+) bytes spill stores.*?Used (\d+) registers", self.log, re.S
        )
        assert found, self.log
        return int(found[2]), int(found[1])

    def complaint(self, entry: str) -> str:
        """Such as that it has serialised the kernel's wgmma."""
        found = re.search(rf"Potential Performance Loss: (.*) in (the )?function '{entry}'", self.log)
        return f"ptxas says: {found[1]}" if found else ""


@cache
def find_ptxas() -> str | None:
    """The ptxas of the package nvidia-cuda-nvcc, or else of a CUDA toolkit."""
    package = importlib.util.find_spec("nvidia")
    roots = package and package.submodule_search_locations
    folders = [*(folder for root in roots or () for folder in sorted(Path(root).glob("*/bin"), reverse=True))]
    folders += [Path(home, "bin") for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    return shutil.which("ptxas", path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")]))


@lru_cache(maxsize=16)
def assemble(ptx: str, architecture: str) -> Assembled:
    if (program := find_ptxas()) is None:
        raise CompileError("making a cubin takes ptxas, which was not found", "Run `pip install nvidia-cuda-nvcc`.")
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [program, "--verbose", f"--gpu-name={architecture}", str(source), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(f"{program} failed for {architecture}:\n{done.stderr.strip()}")
        return Assembled(output.read_bytes(), done.stderr)
