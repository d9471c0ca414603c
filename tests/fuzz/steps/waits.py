"""Waits between blocks, and grid barriers across which a block keeps all that it has.

Each exchange has a slot to itself: a layer of `Mail`, in which a block owns its usual part, and a row of `Flags`, which
start at zero. All blocks must come to it, so it is only put among a program's outermost steps.
"""

from fuzz.steps.scope import EACH, Step, nest, steps

_SLOTS = 6
TENSORS = {"Mail": ((_SLOTS, "m", "n"), "wide"), "Flags": ((_SLOTS, 64), "'int32'")}
_ME = "by * across + bx"


def woven(scope, body):
    """The steps with some exchanges among them. A persistent block has several tiles, and could wait for itself."""
    if scope.settings["grid"] == "persistent" or not scope.chance(0.25):
        return body
    for first in range(0, 2 * scope.one_of(1, 1, 2, 3), 2):
        start = scope.random.randint(0, len(body))
        stop = min(start + scope.one_of(0, 1), len(body))
        body = (*body[:start], *_around(scope, first, body[start:stop]), *body[stop:])
    return body


def _around(scope, first, inner):
    """An exchange after some steps, perhaps with both in a loop or a branch that all blocks take alike."""
    exchange, name = scope.one_of(_grid_barrier, _grid_barrier, _counter_barrier, _relay, _lock), f"round{first}"
    headers = [
        f"for {name} in T.{scope.one_of('serial(2)', 'Pipelined(2, num_stages=2)', 'serial(T.min(Table[3], 2))')}:",
        f"{name} = T.alloc_var('int32', -1)\nwhile {name} < 1:\n    {name} += 1",
        f"{name} = 1\nif Table[5] > 0:",
    ]
    if scope.chance(0.5) or _uses_slot(inner):
        return (*inner, _whole(exchange(scope, first)))
    return (nest(scope.one_of(*headers), *inner, _whole(exchange(scope, f"{first} + {name}"))),)


def _uses_slot(body):
    return any("Mail" in line for step in body for line in step.lines())


def _whole(parts):
    """As one step, since shrinking must not take a signal from its wait."""
    return Step("\n".join(line for step in steps(*parts) for line in step.lines()))


def _send(scope, slot):
    return scope.one_of(
        nest(EACH, f"Mail[{slot}, y + i, x + j] = T.clamp({scope.one_of('acc', 'tmp')}[i, j], -9, 9)"),
        f"T.copy(acc, Mail[{slot}, y, x])",
    )


def _receive(scope, slot, block):
    row, column = f"({block}) // across * bm", f"({block}) % across * bn"
    return scope.one_of(
        nest(EACH, f"acc[i, j] += T.clamp(Mail[{slot}, {row} + i, {column} + j], -9, 9)"),
        f"T.copy(Mail[{slot}, {row}, {column}], tmp)",
    )


def _by_some(scope, *body, may_be_all=False):
    """One thread runs the body, between two barriers."""
    headers = ["if tx == 0:", "if tx == threads - 1:", "for _ in T.Parallel(1):"]
    headers += ["if tx < 40:", "if tx >= 0:", "for _ in T.Parallel(3):"] * may_be_all
    return _whole(["T.sync_threads()", nest(scope.one_of(*headers), *body), "T.sync_threads()"])


def _wait(scope, flag, least):
    poll = scope.one_of(
        f"T.atomic_load({flag})",
        f"T.atomic_load({flag}, 'acquire')",
        f"T.atomic_{scope.one_of('add', 'max')}({flag}, 0, 'acquire', return_prev=True)",
    )
    spin = scope.one_of(
        nest(f"while {poll} < {least}:", "pass"),
        nest(f"seen = T.alloc_var('int32', 0)\nwhile seen < {least}:", f"seen = {poll}"),
        nest("for _ in T.serial(1 << 30):", nest(f"if {poll} >= {least}:", "break")),
    )
    return _by_some(scope, spin, may_be_all=True)


def _any_other(scope):
    return scope.one_of(f"({_ME} + 1) % (across * down)", f"across * down - 1 - ({_ME})", "0")


def _grid_barrier(scope, slot):
    return _send(scope, slot), "T.sync_grid()", _receive(scope, slot, _any_other(scope))


def _counter_barrier(scope, slot):
    arrive = _by_some(scope, f"T.atomic_add(Flags[{slot}, 0], 1, 'release')")
    wait = _wait(scope, f"Flags[{slot}, 0]", "across * down")
    return _send(scope, slot), arrive, wait, _receive(scope, slot, _any_other(scope))


def _relay(scope, slot):
    """Each block waits for an earlier one, or each for a later one."""
    other = f"{_ME} {scope.one_of('- 1', '- 2', '+ 1', '+ 3')}"
    wait = _wait(scope, f"Flags[{slot}, {other}]", 1)
    signal = _by_some(scope, f"T.atomic_store(Flags[{slot}, {_ME}], 1, 'release')")
    return nest(f"if 0 <= {other} < across * down:", wait, _receive(scope, slot, other)), _send(scope, slot), signal


def _lock(scope, slot):
    """The blocks of a column add to its first tile."""
    lock = f"Flags[{slot}, bx]"
    take = _by_some(scope, nest(f"while T.atomic_max({lock}, 1, 'acquire', return_prev=True) == 1:", "pass"))
    add = nest(EACH, f"Mail[{slot}, i, x + j] += T.clamp(acc[i, j], -9, 9)")
    return take, add, _by_some(scope, f"T.atomic_store({lock}, 0, 'release')")
