"""The instructions that a vendor supplies, for one kernel's function.

Data travels as words: a list of uint32 values, or one narrower integer for an access of 1 or 2 bytes.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tilewright.ir.dtypes import DType
from tilewright.ir.expressions import CachePolicy
from tilewright.ir.operators import Op
from tilewright.ir.statements import MemoryOrder, Stmt
from tilewright.targets.gpu.nodes import SyncThreadsCount
from tilewright.targets.gpu.tilings import MatrixInstruction
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import Val

if TYPE_CHECKING:
    from tilewright.targets.gpu.evaluator import ThreadEvaluator


@dataclass(frozen=True)
class Address:
    """`base` is an integer: 64 bits for a tensor, and 32 from the start of shared memory for a tile."""

    space: Literal["global", "shared"]
    base: Val
    offset: int
    cache: CachePolicy | None = None
    is_constant: bool = False
    """Nothing writes this memory while the kernel runs."""


def in_any_base(exp2: Callable[[Val], Val], log2: Callable[[Val], Val]) -> dict[Op, Callable[..., Val]]:
    """The approximations that follow from the hardware's two in base 2."""
    return {
        Op.EXP2: exp2,
        Op.EXP: lambda x: exp2(x * math.log2(math.e)),
        Op.LOG2: log2,
        Op.LOG: lambda x: log2(x) * math.log(2),
        Op.LOG10: lambda x: log2(x) * math.log10(2),
    }


class Instructions(ABC):
    code: Code
    arguments: Sequence[Val]
    """For each of the kernel's parameters; an address is an int64."""
    approximations: Mapping[Op, Callable[..., Val]]
    """The float32 operators that fast-math replaces."""

    @abstractmethod
    def thread(self) -> Val:
        """An int32, as the block's number is."""

    def sleep(self) -> None:  # noqa: B027
        """Let other warps run, in a loop that waits for them."""

    @abstractmethod
    def block(self) -> Val: ...

    @abstractmethod
    def shared_start(self) -> Val: ...

    @abstractmethod
    def load(self, address: Address, fill: list[Val], condition: Val | None) -> list[Val]:
        """As many words as `fill` has, which is the result unless the condition holds."""

    @abstractmethod
    def store(self, address: Address, words: list[Val], condition: Val | None) -> None: ...

    def copy_async(self, source: Address, target: Address, size: int, reads: Val | None, runs: Val | None) -> None:
        """Start a copy. It writes zeros unless it `reads`, and does nothing unless it `runs`."""
        raise AssertionError("`async_copy_bytes` offered this")

    @abstractmethod
    def commit_copies(self) -> None: ...

    @abstractmethod
    def wait_for_copies(self, pending: int) -> None: ...

    @abstractmethod
    def barrier(self, among: Literal["warp", "block"]) -> None:
        """It also orders these threads' accesses to all memory."""

    @abstractmethod
    def syncthreads_count(self, condition: Val, stmt: SyncThreadsCount) -> Val: ...

    @abstractmethod
    def shuffle(self, word: Val, source: Val | int) -> Val:
        """The word of the thread with that number, taken modulo the lanes. A constant is instead a mask to flip bits
        by.
        """

    @abstractmethod
    def atomic(
        self, op: Op | Literal["load", "store"], address: Address, value: Val, dtype: DType, order: MemoryOrder
    ) -> Val | None:
        """On values as they are stored; gives the old one, or None where there is no such instruction."""

    @abstractmethod
    def compare_and_swap(self, address: Address, expected: Val, desired: Val, order: MemoryOrder) -> Val:
        """The old value, of 32 or 64 bits."""

    @abstractmethod
    def multiply(self, instruction: MatrixInstruction, a: list[Val], b: list[Val], c: list[Val]) -> list[Val]:
        """The operands are words, and the accumulators have their own type."""

    def add(self, address: Address, words: list[Val], dtype: DType, condition: Val | None) -> None:
        """Atomically for each element, in no order with anything else."""
        raise AssertionError("`widest_addition` offered this")

    def opaque(self, word: Val) -> Val:
        """The same value, in a form from which the optimiser hoists nothing, where the vendor has one."""
        return word

    @abstractmethod
    def uniform(self, word: Val) -> Val:
        """The word of the warp's first lane, in a form that tells the compiler that all lanes have the same."""

    def fence_async_copies(self) -> None:  # noqa: B027
        """With a barrier after it, orders this thread's use of shared memory before later asynchronous copies."""

    def narrowed(self, value: Val, dtype: DType) -> Val | None:
        """A float32 rounded to a narrower float, as stored; None where the portable code must do it."""
        return None

    def widened(self, stored: Val, dtype: DType) -> Val | None:
        return None

    def statement(self, stmt: Stmt, evaluator: ThreadEvaluator) -> None:
        """Emit a statement that the vendor's own passes made."""
        raise AssertionError(f"no code for {type(stmt).__name__}")
