"""Runs GPU programs on real GPUs, through NVIDIA's driver or AMD's HIP runtime."""
