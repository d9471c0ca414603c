"""Runs GPU programs: on the simulator, or on real GPUs through NVIDIA's driver or AMD's HIP runtime."""
