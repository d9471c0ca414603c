"""Compiled code that outlasts a process: the disk cache, and saved kernels."""
