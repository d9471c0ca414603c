"""Lowering from tile IR to machine code."""
