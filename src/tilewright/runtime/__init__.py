"""Runs compiled kernels: arrays, argument checks, caches, threads and GPU drivers."""
