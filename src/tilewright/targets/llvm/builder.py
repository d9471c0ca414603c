"""A typed layer over llvmlite's builder, so that generated code reads as arithmetic and structured control flow.

with code.count(n) as i:
    total.set(total.get() + code.load(data.offset(i * 4), FLOAT32))
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir

from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

POINTER = DType("ptr", "uint", 64)


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has none. Only intrinsics take it: arithmetic is in float32."""

    def _to_string(self) -> str:
        return "bfloat"


@cache
def llvm_type(dtype: DType | None, lanes: int = 1) -> Any:
    if lanes > 1:
        return ir.VectorType(llvm_type(dtype), lanes)
    special = {None: ir.VoidType, POINTER: ir.PointerType, FLOAT16: ir.HalfType, FLOAT32: ir.FloatType}
    if dtype is None or dtype in special:
        return special[dtype]()
    if dtype is BFLOAT16:
        return _BFloatType()
    assert dtype is FLOAT64 or not dtype.is_float, f"LLVM holds no {dtype}"
    return ir.DoubleType() if dtype is FLOAT64 else ir.IntType(1 if dtype is BOOL else dtype.bits)


def _literal(value: float, dtype: DType) -> str:
    if dtype is POINTER:
        return "null"
    if not dtype.is_float:
        return str(int(value))
    if dtype is FLOAT32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex().upper()


def _arithmetic(signed: str, unsigned: str = "", floating: str = "", *, reflected: bool = False) -> _Operator:
    def method(self: Val, other: Val | float) -> Val:
        a, b = self.code.unify(*((other, self) if reflected else (self, other)))
        name = {"float": floating, "int": signed}.get(a.dtype.kind, unsigned or signed)
        return a.like(getattr(self.code.builder, name)(a.ref, b.ref))

    return method


def _comparison(symbol: str) -> _Operator:
    def method(self: Val, other: Val | float) -> Val:
        a, b = self.code.unify(self, other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"float": floating, "int": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return a.like(getattr(self.code.builder, name)(symbol, a.ref, b.ref), BOOL)

    return method


_Operator = Callable[["Val", "Val | float"], "Val"]


@dataclass(frozen=True, eq=False, slots=True)
class Val:
    """A scalar or a vector. Operators broadcast scalars and Python numbers; `//` and `%` truncate, as LLVM's do."""

    code: Code
    ref: Any
    dtype: DType
    lanes: int = 1

    __add__, __radd__ = _arithmetic("add", "", "fadd"), _arithmetic("add", "", "fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub", "", "fsub"), _arithmetic("sub", "", "fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul", "", "fmul"), _arithmetic("mul", "", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "", "fdiv"), _arithmetic("", "", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("sdiv", "udiv"), _arithmetic("srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    eq, ne = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Val:
        return self.like(self.code.builder.fneg(self.ref)) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ (1 if self.dtype is BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth in Python: use Code.when or Code.select")

    def like(self, ref: Any, dtype: DType | None = None) -> Val:
        return Val(self.code, ref, dtype or self.dtype, self.lanes)

    def to(self, dtype: DType) -> Val:
        """LLVM's plain conversion. From a float to an integer, the value must be in range."""
        source = self.dtype
        if POINTER in (source, dtype) and source is not dtype:
            name = "inttoptr" if dtype is POINTER else "ptrtoint"
        elif llvm_type(source) == llvm_type(dtype):
            return self.like(self.ref, dtype)
        elif source.is_float:
            resize = "fpext" if dtype.bits > source.bits else "fptrunc"
            name = {"float": resize, "int": "fptosi"}.get(dtype.kind, "fptoui")
        elif dtype.is_float:
            name = "sitofp" if source.kind == "int" else "uitofp"
        else:
            name = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "int" else "zext"
        target = llvm_type(dtype, self.lanes)
        return self.like(self.code.append(ir.CastInstr(self.code.builder.block, name, self.ref, target)), dtype)

    def regrouped(self, dtype: DType) -> Val:
        """The same bits, in as many lanes of another width as they fill."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        return Val(self.code, self.code.builder.bitcast(self.ref, llvm_type(dtype, lanes)), dtype, lanes)

    def bits_as(self, dtype: DType) -> Val:
        return self.like(self.code.builder.bitcast(self.ref, llvm_type(dtype, self.lanes)), dtype)

    def min(self, other: Val | float) -> Val:
        return self.code.select(self < other, self, other)

    def max(self, other: Val | float) -> Val:
        return self.code.select(self > other, self, other)

    def offset(self, count: Val | int, element: DType | None = None) -> Val:
        """This pointer moved by a count of bytes, or of elements. A vector of counts gives a vector of pointers."""
        if isinstance(count, int) and count == 0:
            return self
        steps = count if isinstance(count, Val) else self.code.const(count, INT64)
        unit = ir.IntType(element.bits if element else 8)
        moved = self.code.builder.gep(self.ref, [steps.ref], source_etype=unit)
        moved.type = llvm_type(POINTER, steps.lanes)
        return Val(self.code, moved, POINTER, steps.lanes)

    def prefetch(self) -> None:
        """Ask for this address's line in the second-level cache. Any address is safe."""
        read, locality, is_data = (self.code.const(number, INT32) for number in (0, 2, 1))
        self.code.intrinsic("prefetch", [self, read, locality, is_data], None, overloads=[self])

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        if isinstance(self.ref, _Literal):
            return self.code.literal(f"splat ({self.ref.type} {self.ref.get_reference()})", self.dtype, lanes)
        return self.code.literal("poison", self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, position: Val | int) -> Val:
        if self.lanes == 1:
            return self
        return Val(self.code, self.code.builder.extract_element(self.ref, _lane_number(position)), self.dtype)

    def with_lane(self, position: Val | int, value: Val) -> Val:
        if self.lanes == 1:
            return value
        return self.like(self.code.builder.insert_element(self.ref, value.ref, _lane_number(position)))

    def fold(self, combine: Callable[[Val, Val], Val]) -> Val:
        """All lanes combined, by halves."""
        if self.lanes <= 2:
            return self if self.lanes == 1 else combine(self.lane(0), self.lane(1))
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def shuffle(self, picks: Sequence[int], other: Val | None = None) -> Val:
        """The lanes `picks` of this vector followed by `other`."""
        mask = ir.Constant(llvm_type(INT32, len(picks)), list(picks))
        shuffled = self.code.builder.shuffle_vector(self.ref, (self if other is None else other).ref, mask)
        return Val(self.code, shuffled, self.dtype, len(picks))

    def any(self) -> Val:
        return self if self.lanes == 1 else self.code.intrinsic("vector.reduce.or", [self], BOOL, 1, overloads=[self])

    def all(self) -> Val:
        return self if self.lanes == 1 else self.code.intrinsic("vector.reduce.and", [self], BOOL, 1, overloads=[self])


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
        return Val(self, _Literal(llvm_type(dtype, lanes), text), dtype, lanes)

    def const(self, value: float, dtype: DType, lanes: int = 1) -> Val:
        return self.literal(_literal(value, dtype), dtype).splat(lanes)

    def vector(self, values: Sequence[float], dtype: DType) -> Val:
        if len(values) == 1:
            return self.const(values[0], dtype)
        items = ", ".join(f"{llvm_type(dtype)} {_literal(value, dtype)}" for value in values)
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
        data = bytearray(text.encode() + b"\0")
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


@dataclass(eq=False)
class _Literal(ir.Value):  # type: ignore[misc]
    """A constant as text. llvmlite's own make an object for every lane, and have no form for `splat` or `poison`."""

    type: Any
    text: str

    def get_reference(self) -> str:
        return self.text


@dataclass
class _Callee:
    """What llvmlite needs to know of a function that is called through a pointer."""

    function_type: Any
    reference: str
    calling_convention = ""
    type = ir.PointerType()

    def get_reference(self) -> str:
        return self.reference


def _lane_number(position: Val | int) -> Any:
    return position.ref if isinstance(position, Val) else llvm_type(INT32)(position)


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
