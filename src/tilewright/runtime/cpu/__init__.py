"""Loads and runs a kernel's CPU code."""
