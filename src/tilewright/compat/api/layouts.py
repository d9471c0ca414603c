"""The `make_*_layout` helpers. Indexing is logical whatever the layout, so the compiler ignores what they give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.compat.refusals import Refusal
from tilewright.language.refusals import is_special

_DERIVATIONS = ("condense_rep_var", "expand", "repeat", "replicate", "reshape")


@dataclass(frozen=True)
class LayoutHint:
    helper: str

    def __getattr__(self, name: str) -> Any:
        if is_special(name):
            raise AttributeError(name)
        return layout_helper(name) if name in _DERIVATIONS else Refusal(f"Layout.{name}")


def layout_helper(name: str) -> Any:
    return lambda *args, **keywords: LayoutHint(name)
