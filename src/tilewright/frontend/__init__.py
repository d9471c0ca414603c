"""Runs a kernel's Python body once, and records what it does to run-time values as tile IR."""
