"""`jit`, `compile` and the kernel object."""
