"""Links a kernel's variants, its C function and the runtime into one object file.

Every object has the whole runtime as weak symbols, so a program keeps one, and its kernels share a pool. Their names
end in a digest of the runtime's code, which keeps apart the runtimes of different releases.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from tilewright.forks import LLVM_LOCK
from tilewright.targets.host import abi
from tilewright.targets.host.abi import ObjectCode, Pool
from tilewright.targets.host.export.features import compile_for_any_cpu
from tilewright.targets.host.export.function import ENTRY, FUNCTION, Variant, define_function
from tilewright.targets.host.export.posix import STABLE, define_runtime
from tilewright.targets.host.export.printing import define_print, define_printer
from tilewright.targets.host.guards import Aliases
from tilewright.targets.host.signature import Signature
from tilewright.targets.llvm.backend import Compilation, llvm, object_code_of
from tilewright.targets.llvm.builder import Code, Module


def object_file(
    name: str, signature: Signature, fast: ObjectCode, conservative: ObjectCode, in_place: Mapping[Aliases, ObjectCode]
) -> bytes:
    variants = [Variant("tilewright_fast", fast), Variant("tilewright_conservative", conservative)]
    for number, (aliases, code) in enumerate(in_place.items()):
        variants.append(Variant(f"tilewright_in_place_{number}", code, aliases))

    module = Module()
    define_runtime(module)
    define_print(module)
    digest = hashlib.sha256(str(module).encode()).hexdigest()[:12]
    shared = {symbol: symbol if symbol in STABLE else f"{symbol}_{digest}" for symbol in module.globals}
    define_function(module, name, signature, variants)
    for variant in variants:
        define_printer(module, f"{variant.symbol}_printer", variant.code.prints)
    defined = (function for function in module.globals.values() if isinstance(function, Code))
    compile_for_any_cpu((function for function in defined if function.name != ENTRY), fast.machine)
    text = Compilation(module, fast.machine, optimize=False, as_text=True).text

    with LLVM_LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as whole:
        for variant in variants:
            whole.link_in(_parsed(variant, context))
        _name_symbols(whole, name, shared)
        return object_code_of(str(whole), fast.machine)


def _parsed(variant: Variant, context: Any) -> Any:
    assert Pool.threads.offset == 0
    names = {abi.ENTRY: variant.symbol, abi.PRINTER: f"{variant.symbol}_printer", abi.THREADS: abi.POOL}
    module = llvm.parse_assembly(variant.code.llvm, context)
    for symbol in (*module.functions, *module.global_variables):
        symbol.name = names.get(symbol.name, symbol.name)
    return module


def _name_symbols(module: Any, name: str, shared: Mapping[str, str]) -> None:
    """Only the function and the runtime are seen outside. The rest are named after the kernel, for profilers."""
    function = module.get_function(FUNCTION)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.is_declaration or symbol.name == FUNCTION:
            continue
        if symbol.linkage == llvm.Linkage.external and symbol.name in shared:
            symbol.name, symbol.linkage = shared[symbol.name], llvm.Linkage.weak_any
            continue
        symbol.name = f"{name}.{symbol.name.removeprefix('tilewright_')}"
        if symbol.linkage == llvm.Linkage.external:
            symbol.linkage = llvm.Linkage.internal
    function.name = name
    assert function.name == name, "`check_names` refuses the names that the code imports"
