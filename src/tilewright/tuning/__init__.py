"""Searches a kernel's compile-time parameters for the fastest, and keeps the winners in the tuning file."""
