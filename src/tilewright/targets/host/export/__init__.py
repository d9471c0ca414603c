"""A kernel as an object file and a header, for a C program with no Python."""
