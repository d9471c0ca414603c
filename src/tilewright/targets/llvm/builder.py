"""Builds LLVM functions, so that generated code reads as structured control flow around the arithmetic of `Val`.

with code.count(n) as i:
    total.set(total.get() + code.load(data.offset(i * 4), FLOAT32))

It writes LLVM's text directly, a line for each instruction, which is several times faster than `llvmlite.ir`.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tilewright.ir.dtypes import BOOL, INT32, INT64, DType
from tilewright.targets.llvm.values import POINTER as POINTER
from tilewright.targets.llvm.values import Val as Val
from tilewright.targets.llvm.values import llvm_type, spelled, structure_of

Label = str
"""The name of a basic block."""
Parameter = DType | tuple[DType, int]

_WEIGHTS = {
    None: "",
    True: ', !prof !{!"branch_weights", i32 99, i32 1}',
    False: ', !prof !{!"branch_weights", i32 1, i32 99}',
}


class Module:
    """`str` gives its text."""

    def __init__(self) -> None:
        self.globals: dict[str, Code | str] = {}
        """By name: each function that is defined, and the text of the other functions and the variables."""
        self.prototypes: dict[str, tuple[str, list[str]]] = {}
        """The types of each function's result and parameters."""
        self.calls = Counter[str]()
        """How often each function is called by name."""
        self.flags: dict[str, int] = {}

    def unique_name(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(1)))
        return next(name for name in names if name not in self.globals)

    def add_variable(self, name: str, description: str) -> None:
        """Unless there is one of this name."""
        self.globals.setdefault(name, f'@"{name}" = {description}')

    def __str__(self) -> str:
        lines = list(map(str, self.globals.values()))
        if self.flags:
            lines += (
                f'!{n} = !{{i32 1, !"{name}", i32 {value}}}' for n, (name, value) in enumerate(self.flags.items())
            )
            lines.append(f"!llvm.module.flags = !{{{', '.join(f'!{n}' for n in range(len(self.flags)))}}}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Variable:
    """A mutable local, which LLVM turns into a register."""

    code: Code
    slot: str
    dtype: DType
    lanes: int

    def get(self) -> Val:
        return self.code.write(f"load {llvm_type(self.dtype, self.lanes)}, ptr {self.slot}", self.dtype, self.lanes)

    def set(self, value: Val | float) -> None:
        value = value if isinstance(value, Val) else self.code.const(value, self.dtype)
        assert llvm_type(value.dtype) == llvm_type(self.dtype), (value.dtype, self.dtype)
        self.code.write(f"store {value.splat(self.lanes).typed}, ptr {self.slot}")


@dataclass(frozen=True)
class Loop:
    """The blocks to jump to, to leave a loop or to go round again."""

    exit: Label
    repeat: Label


@dataclass
class Switch:
    """Cases may be added after it is written."""

    head: str
    cases: list[Label]
    dtype: DType

    def __str__(self) -> str:
        cases = (f"{llvm_type(self.dtype)} {number}, label %{label}" for number, label in enumerate(self.cases))
        return f"{self.head} [{' '.join(cases)}]"


class Code:
    """One function under construction. A value is named after the number of its line."""

    def __init__(
        self,
        module: Module,
        name: str,
        params: Sequence[Parameter],
        result: Parameter | None,
        *,
        exported: bool = False,
    ) -> None:
        shapes = [param if isinstance(param, tuple) else (param, 1) for param in params]
        self.module, self.name, self.result = module, name, result if isinstance(result, tuple) else (result, 1)
        assert not isinstance(module.globals.get(name), Code), f"{name} is defined twice"
        module.globals[name] = self
        module.prototypes[name] = llvm_type(*self.result), [llvm_type(*shape) for shape in shapes]
        self.args = [Val(self, f"%{number}", *shape) for number, shape in enumerate(shapes)]
        self.calling_convention, self._linkage = "", "" if exported else "internal"
        self._attributes: dict[str, list[str]] = {"": ["nounwind"]} | {arg.ref: [] for arg in self.args}
        self.block: Label = "entry"
        self._slots: list[str] = []
        self._lines: list[str | Switch] = [""] * len(shapes)
        self._labels = itertools.count()
        self._computed: dict[str, str] = {}
        """In the current block, the name of each pure instruction's result."""

    def add_attributes(self, *attributes: str, to: Val | None = None) -> None:
        """To the function, or `to` one of its arguments."""
        known = self._attributes["" if to is None else to.ref]
        known += [attribute for attribute in attributes if attribute not in known]

    def __str__(self) -> str:
        result, types = self.module.prototypes[self.name]
        params = (" ".join([kind, *self._attributes[x.ref], x.ref]) for kind, x in zip(types, self.args, strict=True))
        attributes = sorted(self._attributes[""], key=lambda attribute: attribute.startswith("prologue"))
        head = f'define {self._linkage} {self.calling_convention} {result} @"{self.name}"({", ".join(params)})'
        body = map(str, self._lines[len(self.args) :])
        return "\n".join([" ".join([head, *attributes, "{"]), "entry:", *self._slots, *body, "}"])

    # Instructions

    def write(self, text: str, dtype: DType | None = None, lanes: int = 1) -> Val:
        """One instruction, which has a result if it has a `dtype`."""
        if dtype is None:
            self._lines.append(text)
            return Val(self, "poison", BOOL)
        name = f"%{len(self._lines)}"
        self._lines.append(f"{name} = {text}")
        return Val(self, name, dtype, lanes)

    def compute(self, text: str, dtype: DType, lanes: int = 1) -> Val:
        """An instruction that depends on its operands alone, and so is written once in a block."""
        if (name := self._computed.get(text)) is None:
            name = self._computed[text] = f"%{len(self._lines)}"
            self._lines.append(f"{name} = {text}")
        return Val(self, name, dtype, lanes)

    # Values

    def literal(self, text: str, dtype: DType, lanes: int = 1) -> Val:
        return Val(self, text, dtype, lanes)

    def const(self, value: float, dtype: DType, lanes: int = 1) -> Val:
        return Val(self, spelled(value, dtype), dtype).splat(lanes)

    def vector(self, values: Sequence[float], dtype: DType) -> Val:
        if len(values) == 1:
            return self.const(values[0], dtype)
        items = ", ".join(f"{llvm_type(dtype)} {spelled(value, dtype)}" for value in values)
        return self.literal(f"<{items}>", dtype, len(values))

    def unify(self, *operands: Val | float) -> list[Val]:
        """Operands as values of one type and one number of lanes."""
        dtype, lanes = None, 1
        for operand in operands:
            if isinstance(operand, Val):
                assert dtype is None or operand.dtype is dtype, (dtype, operand.dtype)
                dtype, lanes = operand.dtype, operand.lanes if operand.lanes > lanes else lanes
        assert dtype
        return [each.splat(lanes) if isinstance(each, Val) else self.const(each, dtype, lanes) for each in operands]

    def select(self, condition: Val, if_true: Val | float, if_false: Val | float) -> Val:
        first, second = self.unify(if_true, if_false)
        if condition.lanes > first.lanes:
            first, second = first.splat(condition.lanes), second.splat(condition.lanes)
        return self.compute(f"select {condition.typed}, {first.typed}, {second.typed}", first.dtype, first.lanes)

    def variable(self, initial: Val) -> Variable:
        slot = self._slot(llvm_type(initial.dtype, initial.lanes))
        variable = Variable(self, slot, initial.dtype, initial.lanes)
        variable.set(initial)
        return variable

    def phi(self, first: Val, block: Label) -> Val:
        """At the start of a block: `first` if control came from `block`. `add_incoming` gives it its other values."""
        return self.write(
            f"phi {llvm_type(first.dtype, first.lanes)} [{first.ref}, %{block}]", first.dtype, first.lanes
        )

    def add_incoming(self, phi: Val, value: Val, block: Label) -> None:
        line = int(phi.ref[1:])
        self._lines[line] = f"{self._lines[line]}, [{value.ref}, %{block}]"

    # Memory

    def _slot(self, kind: str) -> str:
        name = f"%s{len(self._slots)}"
        self._slots.append(self._allocation(name, kind))
        return name

    def _allocation(self, name: str, kind: str) -> str:
        return f"{name} = alloca {kind}"

    def stack(self, size: int) -> Val:
        return Val(self, self._slot(f"[{-(-size // 8)} x i64]"), POINTER)

    def load(self, address: Val, dtype: DType, lanes: int = 1, *, order: str = "") -> Val:
        """Nothing is assumed of the alignment, unless the load is atomic (has an `order`)."""
        if order:
            return self.write(f"load atomic {llvm_type(dtype)}, {address.typed} {order}, align {dtype.bytes}", dtype)
        return self.write(f"load {llvm_type(dtype, lanes)}, {address.typed}, align 1", dtype, lanes)

    def store(self, value: Val, address: Val, *, order: str = "") -> None:
        if order:
            self._lines.append(f"store atomic {value.typed}, {address.typed} {order}, align {value.dtype.bytes}")
        else:
            self._lines.append(f"store {value.typed}, {address.typed}, align 1")

    def atomic(self, operation: str, address: Val, value: Val) -> Val:
        return self.write(f"atomicrmw {operation} {address.typed}, {value.typed} seq_cst", value.dtype, value.lanes)

    def compare_and_swap(self, address: Val, expected: Val | int, desired: Val | int) -> Val:
        """Whether an integer, by default of 64 bits, held `expected` and so was changed."""
        old, new = (word if isinstance(word, Val) else self.const(word, INT64) for word in (expected, desired))
        text = f"cmpxchg {address.typed}, {old.typed}, {new.typed} seq_cst seq_cst"
        return self.write(text, structure_of([old.dtype, BOOL])).member(1, BOOL)

    def address_of(self, name: str) -> Val:
        """The address of a function or variable; an unknown one is left for the linker."""
        self.module.add_variable(name, "external global i8")
        return self.literal(f'@"{name}"', POINTER)

    def shared_memory(self, name: str, alignment: int) -> Val:
        """The 32-bit address of a GPU block's shared memory, whose size is given at the launch."""
        self.module.add_variable(name, f"external addrspace(3) global [0 x i8], align {alignment}")
        return self.literal(f'ptrtoint (ptr addrspace(3) @"{name}" to i32)', INT32)

    def string(self, text: str) -> Val:
        name = self.module.unique_name("text")
        self.module.add_variable(
            name, f"private constant {byte_array(text.encode(errors='backslashreplace') + bytes(1))}"
        )
        return self.address_of(name)

    # Calls

    def call(
        self,
        callee: str | Val,
        args: Sequence[Val],
        result: DType | None = None,
        lanes: int = 1,
        *,
        fixed: int = 0,
        notes: str = "",
    ) -> Val:
        """Call a function by address or by name, declaring it if need be.

        A variadic one has `fixed` parameters. `notes` are attributes or metadata, to follow the call.
        """
        types = [llvm_type(arg.dtype, arg.lanes) for arg in args]
        types, returned = [*types[:fixed], "..."] if fixed else types, llvm_type(result, lanes)
        if isinstance(callee, str):
            if callee not in self.module.prototypes:
                self.module.prototypes[callee] = returned, types
                self.module.globals[callee] = f'declare {returned} @"{callee}"({", ".join(types)})'
            self.module.calls[callee] += 1
            returned, declared = self.module.prototypes[callee]
            assert types == declared, f"{callee} takes {declared}, not {types}"
        target = f'@"{callee}"' if isinstance(callee, str) else callee.ref
        kind = f"{returned} ({', '.join(types)})" if fixed else returned
        text = f"call {kind} {target}({', '.join([arg.typed for arg in args])}){notes}"
        return self.write(text, None if returned == "void" else result or BOOL, lanes)

    def intrinsic(
        self, name: str, args: Sequence[Val], result: DType | None, lanes: int = 1, *, overloads: Sequence[Val] = ()
    ) -> Val:
        suffix = "".join([f".{mangled(value)}" for value in overloads])
        return self.call(f"llvm.{name}{suffix}", args, result, lanes)

    def elementwise(self, name: str, *operands: Val | float) -> Val:
        """An intrinsic whose operands and result have one type, such as `fma` or `sqrt`."""
        args = self.unify(*operands)
        return self.intrinsic(name, args, args[0].dtype, args[0].lanes, overloads=args[:1])

    # Basic blocks, which are written one after another. Each must end before the next starts.

    def new_label(self) -> Label:
        return f"b{next(self._labels)}"

    def start(self, block: Label) -> None:
        self._lines.append(f"{block}:")
        self.block, self._computed = block, {}

    def goto(self, block: Label) -> None:
        self._lines.append(f"br label %{block}")

    def continue_in(self, block: Label) -> None:
        self.goto(block)
        self.start(block)

    def branch(self, condition: Val, if_true: Label, if_false: Label, likely: bool | None = None) -> None:
        self._lines.append(f"br {condition.typed}, label %{if_true}, label %{if_false}{_WEIGHTS[likely]}")

    def switch(self, value: Val, default: Label) -> list[Label]:
        """Gives the list of its cases, for 0, 1 and so on, to fill."""
        self._lines.append(switch := Switch(f"switch {value.typed}, label %{default}", [], value.dtype))
        return switch.cases

    # Control flow. After a jump or a return, code goes into a block that nothing reaches.

    def jump(self, block: Label) -> None:
        self.goto(block)
        self.start(self.new_label())

    def ret(self, value: Val | float | None = None) -> None:
        dtype = self.result[0]
        if value is None or dtype is None:
            self._lines.append("ret void")
        else:
            self._lines.append(f"ret {(value if isinstance(value, Val) else self.const(value, dtype)).typed}")
        self.start(self.new_label())

    def finish(self, value: Val | float | None = None) -> str:
        """End the function by returning `value`, and give its name."""
        self.ret(value)
        self._lines.append("unreachable")
        return self.name

    @contextmanager
    def when(self, condition: Val, *, likely: bool | None = None) -> Iterator[None]:
        inside, after = self.new_label(), self.new_label()
        self.branch(condition, inside, after, likely)
        self.start(inside)
        yield
        self.continue_in(after)

    @contextmanager
    def either(self, condition: Val, *, likely: bool | None = None) -> Iterator[list[AbstractContextManager[None]]]:
        """`with code.either(c) as (then, otherwise)`, and a `with` for each side."""
        sides, after = (self.new_label(), self.new_label()), self.new_label()
        self.branch(condition, *sides, likely)
        yield [self._side(side, after) for side in sides]
        self.start(after)

    @contextmanager
    def _side(self, block: Label, after: Label) -> Iterator[None]:
        self.start(block)
        yield
        self.goto(after)

    def exit_when(self, condition: Val, block: Label) -> None:
        self.branch(condition, block, onward := self.new_label())
        self.start(onward)

    @contextmanager
    def forever(self) -> Iterator[Loop]:
        loop = Loop(self.new_label(), self.new_label())
        self.continue_in(loop.repeat)
        yield loop
        self.goto(loop.repeat)
        self.start(loop.exit)

    @contextmanager
    def counted(self, stop: Val | int, start: Val | int = 0, step: int = 1) -> Iterator[tuple[Val, Loop]]:
        dtype = stop.dtype if isinstance(stop, Val) else INT64
        counter = self.variable(start if isinstance(start, Val) else self.const(start, dtype))
        with self.forever() as loop:
            current = counter.get()
            self.exit_when(current >= stop, loop.exit)
            counter.set(self.compute(f"add nsw {current.typed}, {step}", current.dtype))
            yield current, loop

    @contextmanager
    def count(self, stop: Val | int, start: Val | int = 0, step: int = 1) -> Iterator[Val]:
        with self.counted(stop, start, step) as (current, _):
            yield current


def mangled(value: Val) -> str:
    """How an intrinsic's name ends, for a value of this type."""
    dtype = value.dtype
    scalar = "p0" if dtype is POINTER else f"f{dtype.bits}" if dtype.is_float else llvm_type(dtype)
    return f"v{value.lanes}{scalar}" if value.lanes > 1 else scalar


def quoted(data: bytes) -> str:
    return '"' + "".join([chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02X}" for x in data]) + '"'


def byte_array(data: bytes) -> str:
    return f"[{len(data)} x i8] c{quoted(data)}"
