"""`jit`, `compile`, `compile_all` and the kernel object."""
