"""Decodes a kernel once, into a flat list of closures. Calls are inlined, each with its own registers and frame."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from tilewright.errors import KernelError
from tilewright.sim.arguments import Parameter, chosen_kernel
from tilewright.sim.program import Fault, Instruction
from tilewright.sim.ptx.decoder import Decoder
from tilewright.sim.ptx.instructions.control import nothing
from tilewright.sim.ptx.names import Names, Target
from tilewright.sim.ptx.replicas import Replicas
from tilewright.sim.ptx.storage import Storage
from tilewright.sim.ptx.syntax import Function, Label, Module, Scope, Statement, Variable
from tilewright.sim.registers import RegisterFile

_LONGEST = 1_000_000  # instructions, after inlining
_DEEPEST = 80  # scopes, after inlining


class Kernel:
    def __init__(self, module: Module, function: Function) -> None:
        self.function = function
        self.storage = Storage(module)
        self.instructions: list[Instruction] = []
        self.replicas = Replicas()
        self.swap_results: set[int] = set()  # the registers that atom.cas writes
        self.has_fence = False
        self.uses_async_proxy = False
        self._depth = 0
        self.returns: list[tuple[Function, Target]] = []  # the calls that are being inlined
        self._module_names = Names()
        for variable in module.variables.values():
            self._module_names.declare(variable)
        names = Names(self._module_names)
        for variable in function.parameters:
            names.declare(variable)
        if any(variable.space != "param" for variable in function.parameters):
            raise KernelError(f"the parameters of {function.name} must be in .param memory")
        try:
            self.parameters = [Parameter(p.name, self.storage.offset(p), p.size) for p in function.parameters]
        except Fault as fault:
            raise KernelError(fault.problem) from None
        body = function.body or Scope()
        self._add_scope(body, names)
        self._add_statement(Statement(body.last_line, "}", None, "ret", ()), names)
        self.registers = RegisterFile(self.storage.names, self.storage.dtypes, self.storage.constants)

    @property
    def in_call(self) -> bool:
        return bool(self.returns)

    def inline(self, function: Function, arguments: list[Variable], end: Target) -> None:
        """Append a function's body. Its results and parameters are other names for the caller's variables."""
        if any(function is caller for caller, _ in self.returns):
            raise Fault(f"{function.name} is recursive, which is not simulated")
        names = Names(self._module_names)
        for formal, actual in zip([*function.results, *function.parameters], arguments, strict=True):
            names.symbols[formal.name] = actual
        self.returns.append((function, end))
        self._add_scope(function.body or Scope(), names)
        self.returns.pop()
        end.pc = len(self.instructions)

    def _add_scope(self, scope: Scope, outer: Names) -> None:
        if self._depth > _DEEPEST:
            raise Fault("calls and braces are nested too deeply to simulate")
        self._depth += 1
        names = Names(outer)
        names.symbols |= {item.name: Target(table=item.targets) for item in scope.items if isinstance(item, Label)}
        for item in scope.items:
            if isinstance(item, Statement):
                self._add_statement(item, names)
            elif isinstance(item, Scope):
                self._add_scope(item, names)
            elif isinstance(item, Variable):
                space = "local" if item.space == "param" else item.space  # a call's arguments live on the stack
                names.declare(replace(item, space=space) if space in ("reg", "local") else item)
            elif isinstance(target := names.symbols[item.name], Target):
                target.pc = len(self.instructions)
        self._depth -= 1

    def _add_statement(self, statement: Statement, names: Names) -> None:
        pc = len(self.instructions)
        unfinished = Instruction(statement.line, statement.text, statement.opcode, nothing)
        self.instructions.append(unfinished)  # a call appends its function's body after itself
        decoder = Decoder(self, names, statement)
        try:
            if pc > _LONGEST:
                raise Fault("the kernel is too long to simulate")
            step = decoder.decode()
            guard = None if decoder.name == "call" else decoder.guard()
        except Fault as fault:
            raise KernelError(f"{fault.problem}\n  PTX {unfinished}") from None
        self.instructions[pc] = Instruction(statement.line, statement.text, statement.opcode, step, guard)


@lru_cache(maxsize=64)
def kernel_of(module: Module, entry: str | None) -> Kernel:
    kernels = {name: each for name, each in module.functions.items() if each.is_kernel and each.body is not None}
    return Kernel(module, kernels[chosen_kernel("PTX", ".entry", kernels, entry)])
