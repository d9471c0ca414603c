"""Copies and GEMMs that are started now and awaited later."""

from __future__ import annotations

from tilewright.language.tiles import copy

__all__ = ["async_copy", "ptx_commit_group", "ptx_wait_group"]

async_copy = copy


def ptx_commit_group() -> None:
    """Nothing to do: `async_copy` has finished when it returns."""


def ptx_wait_group(num: object = 0) -> None:
    """Nothing to do: `async_copy` has finished when it returns."""
