"""PTX, as NVIDIA's PTX ISA manual defines it."""
