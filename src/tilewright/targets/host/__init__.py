"""The native code around a CPU kernel: its entry from Python, and the scheduler of its blocks."""
