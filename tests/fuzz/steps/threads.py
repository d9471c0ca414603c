"""Thread-level code. `mine` is each thread's variable, `own` its array, and `cells` has an element for each thread."""

from fuzz.steps.scope import nest, steps


def _condition(scope):
    return scope.one_of("tx < 48", "tx % 2 == 0", "tx // 32 == 1", "tx == 0", "tx > 9", "mine > 0")


def _statement(scope):
    neighbour = scope.one_of("(tx + 1) % threads", "threads - 1 - tx", "tx // 2", "(tx + 33) % threads", "0")
    read = scope.one_of(
        f"cells[{neighbour}]",
        f"cells[{neighbour}]",
        f"{scope.one_of('acc', 'tmp')}[tx % bm, tx // bm % bn]",
        f"own[{scope.one_of(0, 3, 'tx % 4', scope.index() + ' % 4')}]",
        "A[y + tx // 8, tx % 8]",
    )
    return scope.one_of(
        *[f"mine += T.clamp(T.cast({read}, wide), -9, 9)"] * 3,
        *["cells[tx] = mine"] * 2,
        f"own[{scope.one_of(0, 3, 'tx % 4')}] = mine - 1",
        f"T.atomic_{scope.one_of('add', 'max')}(cells[tx % {scope.one_of(1, 5, 'threads')}], T.clamp(mine, -2, 2))",
        nest("if tx < bm * bn:", f"{scope.one_of('acc', 'tmp')}[tx // bn, tx % bn] = mine"),
        nest("if tx < bm:", "row[tx] += T.clamp(mine, -9, 9)"),
    )


def _guarded(scope, depth):
    if not depth or scope.chance(0.5):
        return _statement(scope)
    header = scope.one_of(*[f"if {_condition(scope)}:"] * 3, f"for _ in T.serial({scope.one_of(2, 'tx % 3')}):")
    return nest(header, *(_guarded(scope, depth - 1) for _ in range(scope.one_of(1, 2))))


def statements(scope):
    barrier = ["T.sync_threads()"] * scope.chance(0.2)
    return steps(*(_guarded(scope, 2) for _ in range(scope.one_of(2, 3))), *barrier)


def exchange(scope):
    if scope.settings["threads"] % 32:
        return statements(scope)
    exchanged = scope.one_of(
        f"T.shfl_{scope.one_of('xor', 'up', 'down', 'sync')}(mine, {scope.one_of(1, 3, 4)}, {scope.one_of(8, 32)})",
        f"T.warp_reduce_{scope.one_of('sum', 'max', 'min')}(T.clamp(mine, -9, 9))",
        "T.popcount(T.ballot_sync(mine > 0))",
    )
    step = f"mine = {exchanged}"
    return steps(nest("if tx // 32 % 2 == 0:", step) if scope.chance(0.3) else step)


def divergent_tile_operation(scope):
    """It is done once, by the threads that reach it."""
    operation = scope.one_of("T.copy(acc, tmp)", "T.reduce_max(acc, row)", "T.fill(cells, 2)", "T.gemm(a, b, acc)")
    return steps(nest(f"if {_condition(scope)}:", operation))


WRITERS = [statements, statements, statements, exchange, exchange, divergent_tile_operation]
