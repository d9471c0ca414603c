"""NVIDIA GPUs, from Ampere on."""
