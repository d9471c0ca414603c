"""`pass_configs`: TileLang's compiler switches. Two change what a program means, and the others are hints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.frontend.functions import PrimFunc


class _AnyMember(type):
    def __getattr__(cls, name: str) -> PassConfigKey:
        if not name.isupper() or name.startswith("_"):
            raise AttributeError(name)
        return PassConfigKey(name.lower().replace("_", ".", 1))

    __getitem__ = __getattr__


class PassConfigKey(str, metaclass=_AnyMember):
    """A key of `pass_configs`: `PassConfigKey.TL_ENABLE_FAST_MATH` equals "tl.enable_fast_math".

    TileLang's members come and go between its releases, so every upper-case name is one.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        return self.upper().replace(".", "_")

    @property
    def value(self) -> str:
        return str(self)


def as_pass_configs(given: object) -> Mapping[object, object]:
    if given is not None and not isinstance(given, Mapping):
        raise CompileError(f"`pass_configs`: expected a dict, got {given!r}")
    return given or {}


def apply_pass_configs(func: PrimFunc, pass_configs: object) -> PrimFunc:
    given = as_pass_configs(pass_configs)
    if given.get(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC):
        func = replace(func, function=replace(func.function, manual_barriers=True))
    if given.get(PassConfigKey.TL_ENABLE_FAST_MATH):
        func = replace(func, function=replace(func.function, fast_math=True))
    return func
