"""What every target that goes through LLVM shares: a typed builder, scalar operators, math, and the back end."""
