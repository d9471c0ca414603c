"""Measuring and checking kernels."""
