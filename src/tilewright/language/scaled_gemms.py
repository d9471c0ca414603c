"""Sparse and block-scaled GEMMs."""

__all__: list[str] = []
