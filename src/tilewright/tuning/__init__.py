"""Measuring kernels."""
