"""Pointers."""

__all__: list[str] = []
