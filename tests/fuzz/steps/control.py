"""Serial and pipelined loops and branches, around the steps of the other modules."""

from fuzz.steps.scope import nest, steps


def block(scope, writers, length):
    return tuple(step for _ in range(length) for step in _steps(scope, writers))


def _steps(scope, writers):
    depth = len(scope.counters)
    if depth < 3 and scope.chance((0.35, 0.25, 0.1)[depth]):
        return [_loop(scope, writers)]
    work = scope.one_of(*writers)(scope)
    if not scope.chance(0.2):
        return work
    jump = [scope.one_of("break", "continue")] * (depth > 0 and scope.chance(0.3))
    branch = nest(f"if {scope.condition()}:", *work, *jump)
    if scope.chance(0.2):
        return [nest("\n".join([*branch.lines(), "else:"]), *scope.one_of(*writers)(scope))]
    return steps(branch)


def _loop(scope, writers):
    name = f"s{len(scope.counters)}"
    body = block(scope.inside(name), writers, scope.one_of(1, 1, 1, 2, 3))
    extent = scope.one_of(*["T.ceildiv(K, bk)"] * 4, 2, 3, 0, "bx + 1", "T.min(Table[by], 3)", "1, 3", *scope.counters)
    if scope.chance(0.08):
        return nest(f"{name} = T.alloc_var('int32', 0)\nwhile {name} < 2 + bx:\n    {name} += 1", *body)
    pipelined = (f"T.Pipelined({extent}, num_stages={stages})" for stages in (1, 2, 2, 3, 4))
    return nest(f"for {name} in {scope.one_of(f'T.serial({extent})', 'T.serial(3, 0, -2)', *pipelined)}:", *body)
