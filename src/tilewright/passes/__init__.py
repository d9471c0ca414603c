"""Rewrites from tile IR to tile IR, one per file. The interpreter can run the result of each."""
