"""The CPU target: a block is a task for one thread, and a `Parallel` is a loop over vectors."""
