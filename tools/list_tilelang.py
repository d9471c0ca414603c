"""Lists the public names of the installed TileLang, with their parameters' names, for the tests that hold us to them.

    python tools/list_tilelang.py tests/compat/released

Run it once under each release; it needs pytest, but no GPU. Each line of a listing is a name, its parameters if
it can be called, and the releases that have it so. A parameter that has a default ends in `=`. A line for an object's
member starts with its class, as in `JITKernel:get_profiler`.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

MODULES = """
    tilelang tilelang.autotuner tilelang.autotuner.capture tilelang.autotuner.param tilelang.autotuner.tuner
    tilelang.backend.target tilelang.cache tilelang.carver tilelang.carver.arch tilelang.carver.arch.cdna
    tilelang.carver.arch.cuda tilelang.carver.arch.driver tilelang.carver.arch.driver.cuda_driver tilelang.contrib.nvcc
    tilelang.contrib.rocm tilelang.cuda.intrinsics tilelang.cuda.intrinsics.sparse_layout tilelang.cuda.target
    tilelang.dtypes tilelang.engine tilelang.engine.callback tilelang.engine.param tilelang.errors tilelang.jit
    tilelang.jit.kernel tilelang.language.fp8 tilelang.layout tilelang.math tilelang.profiler tilelang.profiler.bench
    tilelang.rocm.target tilelang.testing tilelang.tileop tilelang.tileop.base tilelang.tools tilelang.transform
    tilelang.transform.pass_config tilelang.transform.simplify tilelang.utils tilelang.utils.device
    tilelang.utils.language tilelang.utils.tensor tilelang.utils.version
""".split()  # noqa: SIM905
_OWNERS = ("tilelang", "tvm", "tvm_ffi")


def parameters(function: Any) -> str:
    """As in `(a, b=, *, c=, **rest)`. It is `(...)` where Python cannot tell."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return "(...)"
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def is_borrowed(value: object) -> bool:
    """Whether a module merely imported this from Python's library, or from another package."""
    origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
        return isinstance(origin, str) and origin.partition(".")[0] not in _OWNERS
    return origin in ("typing", "__future__")


def members(owner: object, prefix: str) -> Iterator[str]:
    for name in dir(owner):
        if name.startswith("_") or name == "TYPE_CHECKING":
            continue
        try:
            value = getattr(owner, name)
        except Exception:  # A property that needs a GPU is public all the same.
            value = None
        if not (inspect.ismodule(owner) and is_borrowed(value)):
            yield f"{prefix}{name}{parameters(value) if callable(value) else ''}"


def module_members(path: str) -> Iterator[str]:
    if find_spec(path):  # Not every release has every module.
        yield from members(importlib.import_module(path), f"{path}.")


def objects() -> dict[str, object]:
    """One of each kind of object that a script is handed."""
    import tilelang
    import tilelang.language as T
    from tilelang.autotuner import AutoTuner
    from tilelang.autotuner.param import AutotuneResult

    def factory(n=8):
        @T.prim_func
        def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
            for i in T.serial(n):
                Y[i] = X[i]

        return main

    program, function = factory(), tilelang.jit(out_idx=[1], target="c")(factory)
    kernel = tilelang.compile(program, out_idx=[1], target="c", execution_backend="cython")
    return {
        "AutoTuneImpl": tilelang.autotune(configs=[{"n": 8}])(function),
        "AutoTuner": AutoTuner(factory, [{"n": 8}]),
        "AutotuneResult": AutotuneResult(),
        "Buffer": program.buffer_map[program.params[0]],
        "Environment": tilelang.env,
        "JITImpl": function,
        "JITKernel": kernel,
        "KernelParam": kernel.params[0],
        "PrimFunc": program,
        "Profiler": kernel.get_profiler(),
    }


def update(listing: Path, release: str, entries: list[str]) -> None:
    """Replace what the listing says of this release, and keep the rest."""
    releases = defaultdict(set)
    for line in listing.read_text().splitlines() if listing.exists() else ():
        entry, _, known = line.partition("  # ")
        releases[entry] = set(known.split()) - {release}
    for entry in entries:
        releases[entry].add(release)
    listing.write_text("".join(f"{entry}  # {' '.join(sorted(r))}\n" for entry, r in sorted(releases.items()) if r))


def main(folder: Path) -> None:
    release = importlib.import_module("tilelang").__version__
    listings = {
        "language": list(members(importlib.import_module("tilelang.language"), "")),
        "modules": [entry for path in MODULES for entry in module_members(path)],
        "objects": [entry for kind, made in objects().items() for entry in members(made, f"{kind}:")],
    }
    folder.mkdir(exist_ok=True)
    for name, entries in listings.items():
        update(folder / f"{name}.txt", release, entries)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
