"""Builds LLVM functions, so that generated code reads as structured control flow around the arithmetic of `Val`.

with code.count(n) as i:
    total.set(total.get() + code.load(data.offset(i * 4), FLOAT32))
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from tilewright.ir.dtypes import BOOL, INT32, INT64, DType
from tilewright.targets.llvm.values import POINTER as POINTER
from tilewright.targets.llvm.values import Literal, spelled
from tilewright.targets.llvm.values import Val as Val
from tilewright.targets.llvm.values import llvm_type as llvm_type


@dataclass(frozen=True)
class Variable:
    """A mutable local, which LLVM turns into a register."""

    code: Code
    slot: Any
    dtype: DType
    lanes: int

    def get(self) -> Val:
        return Val(self.code, self.code.builder.load(self.slot), self.dtype, self.lanes)

    def set(self, value: Val | float) -> None:
        value = value if isinstance(value, Val) else self.code.const(value, self.dtype)
        self.code.builder.store(value.splat(self.lanes).ref, self.slot)


@dataclass(frozen=True)
class Loop:
    """The blocks to jump to, to leave a loop or to go round again."""

    exit: Any
    repeat: Any


Parameter = DType | tuple[DType, int]


class Code:
    """One function under construction."""

    def __init__(
        self, module: Any, name: str, params: Sequence[Parameter], result: Parameter | None, *, exported: bool = False
    ) -> None:
        shapes = [param if isinstance(param, tuple) else (param, 1) for param in params]
        self.result = result if isinstance(result, tuple) else (result, 1)
        signature = ir.FunctionType(llvm_type(*self.result), [llvm_type(*shape) for shape in shapes])
        self.module, self.function = module, ir.Function(module, signature, name)
        self.function.linkage = "" if exported else "internal"
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.args = [Val(self, arg, *shape) for arg, shape in zip(self.function.args, shapes, strict=True)]

    def append(self, instruction: Any) -> Any:
        self.builder._insert(instruction)
        return instruction

    # Values

    def literal(self, text: str, dtype: DType, lanes: int = 1) -> Val:
        return Val(self, Literal(llvm_type(dtype, lanes), text), dtype, lanes)

    def const(self, value: float, dtype: DType, lanes: int = 1) -> Val:
        return self.literal(spelled(value, dtype), dtype).splat(lanes)

    def vector(self, values: Sequence[float], dtype: DType) -> Val:
        if len(values) == 1:
            return self.const(values[0], dtype)
        items = ", ".join(f"{llvm_type(dtype)} {spelled(value, dtype)}" for value in values)
        return self.literal(f"<{items}>", dtype, len(values))

    def unify(self, *operands: Val | float) -> list[Val]:
        """Operands as values of one type and one number of lanes."""
        values = [operand for operand in operands if isinstance(operand, Val)]
        dtype, lanes = values[0].dtype, max(value.lanes for value in values)
        assert all(value.dtype is dtype for value in values), [value.dtype for value in values]
        return [(each if isinstance(each, Val) else self.const(each, dtype)).splat(lanes) for each in operands]

    def select(self, condition: Val, if_true: Val | float, if_false: Val | float) -> Val:
        first, second = (side.splat(max(side.lanes, condition.lanes)) for side in self.unify(if_true, if_false))
        return first.like(self.builder.select(condition.ref, first.ref, second.ref))

    def variable(self, initial: Val) -> Variable:
        slot = self._slot(llvm_type(initial.dtype, initial.lanes))
        variable = Variable(self, slot, initial.dtype, initial.lanes)
        variable.set(initial)
        return variable

    # Memory

    def _slot(self, kind: Any) -> Any:
        return self._entry.alloca(kind)

    def stack(self, size: int) -> Val:
        slot = self._slot(ir.ArrayType(ir.IntType(64), -(-size // 8)))
        slot.type = llvm_type(POINTER)
        return Val(self, slot, POINTER)

    def load(self, address: Val, dtype: DType, lanes: int = 1, *, order: str = "") -> Val:
        """Nothing is assumed of the alignment, unless the load is atomic (has an `order`)."""
        kind = llvm_type(dtype, lanes)
        if order:
            return Val(self, self.builder.load_atomic(address.ref, order, dtype.bytes, typ=kind), dtype)
        return Val(self, self.builder.load(address.ref, align=1, typ=kind), dtype, lanes)

    def store(self, value: Val, address: Val, *, order: str = "") -> None:
        if order:
            self.append(ir.StoreAtomicInstr(self.builder.block, value.ref, address.ref, order, value.dtype.bytes))
        else:
            self.builder.store(value.ref, address.ref, align=1)

    def atomic(self, operation: str, address: Val, value: Val) -> Val:
        return value.like(self.builder.atomic_rmw(operation, address.ref, value.ref, "seq_cst"))

    def compare_and_swap(self, address: Val, expected: Val | int, desired: Val | int) -> Val:
        """Whether an integer, by default of 64 bits, held `expected` and so was changed."""
        old, new = (word if isinstance(word, Val) else self.const(word, INT64) for word in (expected, desired))
        outcome = self.builder.cmpxchg(address.ref, old.ref, new.ref, "seq_cst")
        return Val(self, self.builder.extract_value(outcome, 1), BOOL)

    def address_of(self, name: str) -> Val:
        """The address of a function or variable; an unknown one is left for the linker."""
        if name not in self.module.globals:
            ir.GlobalVariable(self.module, ir.IntType(8), name)
        return self.literal(self.module.globals[name].get_reference(), POINTER)

    def shared_memory(self, name: str, alignment: int) -> Val:
        """The 32-bit address of a GPU block's shared memory, whose size is given at the launch."""
        if name not in self.module.globals:
            ir.GlobalVariable(self.module, ir.ArrayType(ir.IntType(8), 0), name, addrspace=3).align = alignment
        return self.literal(f"ptrtoint (ptr addrspace(3) {self.module.globals[name].get_reference()} to i32)", INT32)

    def string(self, text: str) -> Val:
        data = bytearray(text.encode(errors="backslashreplace") + b"\0")
        constant = ir.Constant(ir.ArrayType(ir.IntType(8), len(data)), data)
        variable = ir.GlobalVariable(self.module, constant.type, self.module.get_unique_name("text"))
        variable.initializer, variable.global_constant, variable.linkage = constant, True, "private"
        return self.address_of(variable.name)

    # Calls

    def call(
        self, callee: str | Val, args: Sequence[Val], result: DType | None = None, lanes: int = 1, *, fixed: int = 0
    ) -> Val:
        """Call a function by address or by name, declaring it if need be. A variadic one has `fixed` parameters."""
        types = [arg.ref.type for arg in (args[:fixed] if fixed else args)]
        signature = ir.FunctionType(llvm_type(result, lanes), types, var_arg=bool(fixed))
        target: Any
        if isinstance(callee, Val):
            target = _Callee(signature, callee.ref.get_reference())
        else:
            target = self.module.globals.get(callee) or ir.Function(self.module, signature, callee)
        return Val(self, self.builder.call(target, [arg.ref for arg in args]), result or BOOL, lanes)

    def intrinsic(
        self, name: str, args: Sequence[Val], result: DType | None, lanes: int = 1, *, overloads: Sequence[Val] = ()
    ) -> Val:
        suffix = "".join(f".{_mangled(value)}" for value in overloads)
        return self.call(f"llvm.{name}{suffix}", args, result, lanes)

    def elementwise(self, name: str, *operands: Val | float) -> Val:
        """An intrinsic whose operands and result have one type, such as `fma` or `sqrt`."""
        args = self.unify(*operands)
        return self.intrinsic(name, args, args[0].dtype, args[0].lanes, overloads=args[:1])

    # Control flow. After a jump or a return, code goes into a block that nothing reaches.

    def jump(self, block: Any) -> None:
        self.builder.branch(block)
        self.builder.position_at_end(self.function.append_basic_block())

    def ret(self, value: Val | float | None = None) -> None:
        dtype = self.result[0]
        if value is None or dtype is None:
            self.builder.ret_void()
        else:
            self.builder.ret((value if isinstance(value, Val) else self.const(value, dtype)).ref)
        self.builder.position_at_end(self.function.append_basic_block())

    def finish(self, value: Val | float | None = None) -> str:
        """End the function by returning `value`, and give its name."""
        self.ret(value)
        self.builder.unreachable()
        return str(self.function.name)

    @contextmanager
    def when(self, condition: Val, *, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.ref, likely):
            yield

    @contextmanager
    def either(self, condition: Val, *, likely: bool | None = None) -> Iterator[tuple[Any, Any]]:
        """`with code.either(c) as (then, otherwise)`, and a `with` for each side."""
        with self.builder.if_else(condition.ref, likely) as sides:
            yield sides

    def exit_when(self, condition: Val, block: Any) -> None:
        onward = self.function.append_basic_block()
        self.builder.cbranch(condition.ref, block, onward)
        self.builder.position_at_end(onward)

    @contextmanager
    def forever(self) -> Iterator[Loop]:
        loop = Loop(self.function.append_basic_block(), self.function.append_basic_block())
        self.builder.branch(loop.repeat)
        self.builder.position_at_end(loop.repeat)
        yield loop
        self.builder.branch(loop.repeat)
        self.builder.position_at_end(loop.exit)

    @contextmanager
    def counted(self, stop: Val | int, start: Val | int = 0, step: int = 1) -> Iterator[tuple[Val, Loop]]:
        dtype = stop.dtype if isinstance(stop, Val) else INT64
        counter = self.variable(start if isinstance(start, Val) else self.const(start, dtype))
        with self.forever() as loop:
            current = counter.get()
            self.exit_when(current >= stop, loop.exit)
            counter.set(current.like(self.builder.add(current.ref, self.const(step, dtype).ref, flags=["nsw"])))
            yield current, loop

    @contextmanager
    def count(self, stop: Val | int, start: Val | int = 0, step: int = 1) -> Iterator[Val]:
        with self.counted(stop, start, step) as (current, _):
            yield current


@dataclass
class _Callee:
    """What llvmlite needs to know of a function that is called through a pointer."""

    function_type: Any
    reference: str
    calling_convention = ""
    type = ir.PointerType()

    def get_reference(self) -> str:
        return self.reference


def _mangled(value: Val) -> str:
    scalar = "p0" if value.dtype is POINTER else llvm_type(value.dtype).intrinsic_name
    return f"v{value.lanes}{scalar}" if value.lanes > 1 else scalar


def add_attribute(holder: Any, *attributes: str) -> None:
    """To a function or an argument. llvmlite's own way takes only the attributes that it has heard of."""
    holder.attributes._known = dict.fromkeys([*holder.attributes._known, *attributes], False)
    for attribute in attributes:
        holder.attributes.add(attribute)


def new_module() -> Any:
    return ir.Module("tilewright", context=ir.Context())
