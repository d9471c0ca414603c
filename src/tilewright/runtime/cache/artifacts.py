"""Where a kernel's compiled artifacts come from: the file that it was loaded from, the disk cache, or else the
compiler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tilewright.config import is_set, logger
from tilewright.errors import CompileError, DeviceError
from tilewright.ir.encoding import IR, Json, Tables, Vocabulary, decode, encode
from tilewright.ir.schedule import Schedule
from tilewright.passes.manager import one_compile
from tilewright.runtime.cache import disk
from tilewright.targets.gpu import program
from tilewright.targets.host.abi import Cpu, ObjectCode
from tilewright.targets.host.signature import Signature
from tilewright.targets.llvm.machine import Machine

Artifact = TypeVar("Artifact")
Code = Mapping[str, Mapping[str, Any]]
"""Compiled artifacts, by target and name."""

COMPILED = Vocabulary(
    {
        **IR.kinds,
        "machine": Machine,
        "processor": Cpu,
        "object_code": ObjectCode,
        "gpu_program": program.Program,
        "gpu_kernel": program.Kernel,
        "tensor_map": program.TensorMap,
    },
    {**IR.unique, "records": program.RECORDS, "tickets": program.TICKETS},
)


_is_cached_only = ContextVar("is_cached_only", default=False)


class NotCached(Exception):
    """An artifact would have to be compiled."""


@contextmanager
def cached_only() -> Iterator[None]:
    """Inside, what would compile raises `NotCached`."""
    token = _is_cached_only.set(True)
    try:
        yield
    finally:
        _is_cached_only.reset(token)


class Artifacts:
    """One kernel's artifacts, by target and name. They hold no source location that is not one of the function's own.

    A key has the function without its locations, and an entry refers to those by number. So a kernel that has moved,
    within its file or to another, is found again, and its errors point to where it now is.
    """

    def __init__(
        self, signature: Signature, schedule: Schedule, code: Code | None = None, saved_for: Sequence[str] = ()
    ) -> None:
        self.signature, self.schedule = signature, schedule
        self.held = {target: dict(artifacts) for target, artifacts in (code or {}).items()}
        self.saved_for = saved_for
        """The only targets that a loaded kernel may be used on."""
        self._warned: set[str] = set()
        self._encoded: tuple[Json, Tables] | None = None

    def get(
        self,
        target: str,
        name: str,
        compile: Callable[[], Artifact],
        *context: Json,
        is_common: bool = False,
        cached_as: str = "",
    ) -> Artifact:
        """`context` is whatever else the artifact depends on. A common artifact is the same for every kernel.

        Targets whose artifacts are `cached_as` the same name share their entries.
        """
        if self.saved_for and target not in self.saved_for:
            raise DeviceError(
                f"{self.signature.function.name} was saved for {' and '.join(self.saved_for)}, not for {target}",
                f'Compile it again as it loads, with tw.load(path, target="{target}").',
            )
        held = self.held.setdefault(target, {})
        if name not in held:
            identity, tables = (None, Tables()) if is_common else self.identity()
            key = [identity, cached_as or target, name, context]
            held[name] = cached(lambda: self._compile(target, name, compile), key, tables)
        artifact: Artifact = held[name]
        return artifact

    def apart(self) -> Artifacts:
        """An empty store for the same kernel."""
        other = Artifacts(self.signature, self.schedule)
        other._encoded = self._encoded
        return other

    def encoded(self, target: str) -> Json:
        """What is held for a target, for another process that has the same program to `adopt`."""
        return encode(self.held[target], COMPILED, self.identity()[1])[0]

    def adopt(self, target: str, document: Json) -> None:
        self.held[target] = decode(document, COMPILED, self.identity()[1])[0] | self.held.get(target, {})

    def warn_of_serial_blocks(self, measured: Sequence[Any], *, is_unsaved: bool) -> None:
        """Once for each way in which arguments overlap. It `is_unsaved` if the file lacks the variant to use."""
        reason = "they are not proved to touch separate elements. If they do, say so in the kernel with "
        reason += "T.annotate_independent_blocks(); or pass arrays that do not overlap."
        if is_unsaved:
            reason = "it was not saved with a variant for working in place. Make such a call before saving it."
        if (overlap := self.signature.guards.describe_overlap(measured)) not in self._warned:
            self._warned.add(overlap)
            name = self.signature.function.name
            logger.warning("%s: %s, so its blocks run one at a time, which is slow: %s", name, overlap, reason)

    def identity(self) -> tuple[Json, Tables]:
        if self._encoded is None:
            document, tables = encode((self.signature.function, self.signature.out_idx, self.schedule))
            self._encoded = [document["root"], document["nodes"]], tables
        return self._encoded

    def _compile(self, target: str, name: str, compile: Callable[[], Artifact]) -> Artifact:
        if _is_cached_only.get():
            raise NotCached
        if is_set("TILEWRIGHT_FORBID_COMPILE"):
            function = self.signature.function
            raise CompileError(
                f"{function.name} needs compiling for {target} ({name}), and TILEWRIGHT_FORBID_COMPILE is set",
                "Make this call during the warm-up, or save the kernel and load it with tw.load.",
                function.location,
            )
        with one_compile():
            return compile()


def cached(make: Callable[[], Artifact], identity: Json, tables: Tables | None = None) -> Artifact:
    """What `make` gives is decoded from its entry even when it is new, so that a hit cannot behave differently."""
    key = disk.key_for(identity)
    document = disk.read(key) if key else None
    if document is None:
        document, _ = encode(make(), COMPILED, tables)
        if key:
            disk.write(key, document)
    artifact: Artifact = decode(document, COMPILED, tables)[0]
    return artifact
