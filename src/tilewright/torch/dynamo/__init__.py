"""Puts the calls of kernels, `@tw.jit` functions and `ops` into the graphs of `torch.compile`.

Dynamo interprets a function's bytecode with a variable for each value. On reaching a function that is marked
`in_graph`, it imports `calls`, whose handler records a custom operator made for that call. Any backend can run that.
"""
