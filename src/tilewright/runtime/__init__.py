"""Runs compiled kernels: argument checks, native launchers and threads."""
