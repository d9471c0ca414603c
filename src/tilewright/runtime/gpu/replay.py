"""The quick way through a call: repeating the launches of an earlier one that was checked, at new addresses.

All that the checks, the choice of a variant and the program's host part look at is made a key. For `f(A, x)` that
returns one tensor, the function that is written is, in short:

    def launch(a0, a1):
        p0 = a0.data_ptr()
        index, steps, still_holds, ..., new_o0 = plans[type(a0), a0.shape, a0.stride(), ..., p0 % 16, type(a1)]
        o0 = new_o0()
        for step in steps:
            step(current_stream(index), (p0, a1, o0.data_ptr()))
        return o0

The guards that depend on addresses are tested again, with all else filled in. A scalar that only the GPU reads stays
out of the key, so that a seed or a step size may change at every call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from tilewright.caching import BoundedCache
from tilewright.errors import DeviceError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.evaluation import python_function
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import rewrite_statements, used_variables, walk
from tilewright.runtime.arguments import BoundCall, given_tensors
from tilewright.runtime.arrays import ReplayableLibrary, library_of, place_of
from tilewright.runtime.cache.artifacts import Artifacts
from tilewright.runtime.gpu.device import BoundTensorMap
from tilewright.runtime.gpu.driver import Gpu
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.runtime.gpu.places import current_gpu, gpu_at
from tilewright.runtime.gpu.submission import Started, Submission
from tilewright.runtime.views import span
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.context import Architecture
from tilewright.targets.gpu.program import RECORDS, Program, passed_as
from tilewright.targets.host.abi import DECLINED
from tilewright.targets.host.guards import DISJOINT
from tilewright.targets.host.signature import Signature, entries

_MOST_PLANS, _MOST_MAPS = 1024, 64
_NUMBERS = (bool, int, float, np.int32, np.int64, np.float64)

_Step = Callable[[int, tuple[Any, ...]], None]


class Replays:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._replayers: dict[Hashable, _Replayer] = {}
        self._steering: dict[int, frozenset[Var] | None] = {}

    def learn(self, args: Sequence[object], call: BoundCall, submission: Submission) -> Callable[..., Any] | None:
        """Record a call that succeeded. Gives the function that now repeats it, if it can be repeated."""
        signature, pairs = self._signature, list(zip(self._signature.inputs, args, strict=True))
        libraries = {library_of(arg) for param, arg in pairs if isinstance(param, Buffer) and arg is not None}
        library = libraries.pop() if len(libraries) == 1 else None
        if not isinstance(library, ReplayableLibrary) or not submission.launches:
            return None
        program = submission.launches[0].program
        if id(program) not in self._steering:
            self._steering[id(program)] = _steering(signature, program)
        steering = self._steering[id(program)]
        if steering is None or any(isinstance(param, Var) and type(arg) not in _NUMBERS for param, arg in pairs):
            return None
        if (kind := (library, steering, program.counters)) not in self._replayers:
            self._replayers[kind] = _Replayer(signature, *kind)
        return self._replayers[kind].learn(args, call, submission)


def _steering(signature: Signature, program: Program) -> frozenset[Var] | None:
    """The scalar parameters whose values matter on the host. None if the host does more than launch."""

    def without_body(stmt: s.Stmt) -> Iterator[s.Stmt]:
        yield replace(stmt, setup=s.Block(), body=s.Block()) if isinstance(stmt, s.Launch) else stmt

    host, function = rewrite_statements(program.host, without_body), signature.function
    needs_memory = any(kernel.workspace or RECORDS in kernel.parameters for kernel in program.kernels.values())
    if needs_memory or function.pointers or any(isinstance(stmt, s.Print | s.Attach) for stmt in walk(host)):
        return None
    used = used_variables(host).union(*(e.expected.variables for tensor in function.tensors for e in entries(tensor)))
    scalars = (param for param in signature.inputs if isinstance(param, Var))
    return frozenset(
        var for var in scalars if var in used or (var.dtype.is_float and passed_as(var.dtype) != var.dtype)
    )


class _Replayer:
    def __init__(
        self, signature: Signature, library: ReplayableLibrary, steering: frozenset[Var], counters: Sequence[Buffer]
    ) -> None:
        self._signature, self._library, self._steering = signature, library, steering
        inputs, self._allocated = signature.inputs, [*signature.allocated, *counters]
        self._tensors = [n for n, param in enumerate(inputs) if param in signature.touched]
        self._shrinkable = self._tensors if library.room else []
        self._scalars = [n for n, param in enumerate(inputs) if isinstance(param, Var) and param not in steering]
        passed = [*(inputs[n] for n in (*self._tensors, *self._scalars)), *self._allocated]
        self._positions = {param: position for position, param in enumerate(passed)}
        self._plans = BoundedCache[Hashable, tuple[Any, ...]](_MOST_PLANS)
        names: dict[str, Any] = {
            "plans": self._plans,
            "current_stream": library.stream_finder(),
            "inf": math.inf,
            **library.names(),
        }
        exec(compile("\n".join(self._source()), f"<launcher of {signature.function.name}>", "exec"), names)
        self._key: Any = names["key"]
        self._launch: Callable[..., Any] = names["launch"]

    def _source(self) -> Iterator[str]:
        signature, library, address = self._signature, self._library, self._library.address.format
        outputs = [f"o{n}" for n in range(len(self._allocated))]
        reading = [
            f"[{', '.join(f'a{n}' for n in range(len(signature.inputs)))}] = args",
            *(f"p{n} = {address(f'a{n}')}" for n in self._tensors),
        ]
        key = ", ".join(self._key_parts(n, param) for n, param in enumerate(signature.inputs))
        yield from ["def key(args):", *(f"    {line}" for line in reading), f"    return ({key},)"]

        sizes = [f"size{n}" for n in self._shrinkable]
        shrunk = (f"{str(library.room).format(f'a{n}')} < size{n}" for n in self._shrinkable)
        refusals = [library.is_observed, *shrunk, *map(self._misfit, self._scalars)]
        if signature.guards.may_overlap is not build.FALSE:
            refusals.append(f"not still_holds({', '.join(f'p{n}' for n in self._tensors)})[0]")
        attempt = [
            *reading,
            f"{', '.join(['index, steps, still_holds', *sizes, *(f'new_{o}' for o in outputs)])} = plans[{key},]",
            f"if {' or '.join(refusals)}: return {DECLINED}",
            *(f"{output} = new_{output}()" for output in outputs),
        ]
        values = [*(f"p{n}" for n in self._tensors), *(f"a{n}" for n in self._scalars), *map(address, outputs)]
        returned = outputs[: len(signature.outputs)]
        yield from ["def launch(*args):", "    try:", *(f"        {line}" for line in attempt)]
        yield f"    except Exception: return {DECLINED}"
        yield f"    stream, values = current_stream(index), ({''.join(f'{value}, ' for value in values)})"
        yield from (f"    {library.on_write.format(f'a{n}')}" for n in signature.written_positions)
        yield "    for step in steps: step(stream, values)"
        yield f"    return {returned[0] if len(returned) == 1 else '[' + ', '.join(returned) + ']'}"

    def _key_parts(self, n: int, param: Buffer | Var) -> str:
        if isinstance(param, Var):  # Equality does not tell 0.0 from -0.0.
            value = f"repr(a{n})" if param.dtype.is_float else f"a{n}"
            return f"type(a{n}), {value}" if param in self._steering else f"type(a{n})"
        parts = f"type(a{n}), {self._library.key.format(f'a{n}')}"
        if n in self._tensors:
            return f"{parts}, p{n} % {VECTOR_BYTES} if p{n} else None"
        return f"None if a{n} is None else ({parts})"

    def _misfit(self, n: int) -> str:
        dtype = self._signature.inputs[n].dtype
        if dtype.format:
            return f"{dtype.format.largest} < abs(a{n}) < inf"
        return f"not {dtype.limits[0]} <= a{n} <= {dtype.limits[1]}"

    def learn(self, args: Sequence[object], call: BoundCall, submission: Submission) -> Callable[..., Any]:
        sizes = [span(call.values[self._signature.inputs[n]])[1] for n in self._shrinkable]
        steps = [self._clearing(submission.gpu, position, size) for position, size in submission.cleared.items()]
        steps += (self._step(submission.gpu, started) for started in submission.launches)
        plan = submission.gpu.index, steps, self._address_test(call), *sizes, *submission.allocators
        self._plans.put(self._key(args), plan)
        return self._launch

    def _address_test(self, call: BoundCall) -> Callable[..., tuple[Any, ...]]:
        """Whether tensors like this call's, at other addresses, pass the guards and overlap in the same way."""
        guards = self._signature.guards
        known: dict[Buffer | Var, Any] = call.values | dict(zip(guards.parameters, call.measured, strict=True))
        values: dict[Expr, Expr] = {var: build.const(known[var], var.dtype) for var in guards.parameters}
        values |= {size: build.index(known.get(size, 0)) for size, _ in guards.sizes}
        moving = [measures for tensor, measures in guards.measures.items() if tensor in self._signature.touched]
        for measures in (measures for measures in moving if known[measures.end]):
            values[measures.end] = build.add(measures.start, known[measures.end] - known[measures.start])
            del values[measures.start]
        tests = [guard.holds for guard in guards.checks if guard.kind == "apart"]
        tests.append(build.equal(guards.aliasing, call.aliasing))
        test = build.substitute(build.all_of(tests), values)
        if call.aliasing == DISJOINT:
            test = build.apply(Op.OR, build.negate(build.substitute(guards.may_overlap, values)), test)
        return python_function([measures.start for measures in moving], [test])

    def _clearing(self, gpu: Gpu, allocated: int, size: int) -> _Step:
        position = self._positions[self._allocated[allocated]]
        return lambda stream, values: gpu.clear(values[position], size, stream)

    def _step(self, gpu: Gpu, started: Started) -> _Step:
        """Each argument is picked from the call's values, from this launch's constants, or from its tensor maps."""
        pairs, count = list(zip(started.kernel.parameters, started.arguments, strict=True)), len(self._positions)
        fixed = {p: value.item() for p, value in pairs if isinstance(value, np.generic) and p not in self._positions}
        bound = {p: value for p, value in pairs if isinstance(value, BoundTensorMap)}
        positions: dict[Any, int] = {**self._positions, **{p: count + n for n, p in enumerate([*fixed, *bound])}}
        order = [positions[parameter] for parameter, _ in pairs]
        pick: Any = itemgetter(*order) if len(order) > 1 else lambda values: [values[at] for at in order]
        maps = [
            (self._positions[value.recipe.tensor], lru_cache(_MOST_MAPS)(partial(gpu.encode, value)))
            for value in bound.values()
        ]
        start, blocks, constants = started.start, started.blocks, tuple(fixed.values())
        if maps:
            return lambda stream, values: start(
                blocks, stream, pick([*values, *constants, *[encode(values[at]) for at, encode in maps]])
            )
        return lambda stream, values: start(blocks, stream, pick(values + constants))


# A kernel compiled for one architecture, and run on whichever GPU its tensors are on.


class DriverExecutable(GpuExecutable):
    """`launch` only replays. A call unlike all earlier ones is checked and run by `recover`."""

    def __init__(self, artifacts: Artifacts, vendor: str, architecture: Architecture) -> None:
        super().__init__(artifacts, f"{vendor}:{architecture.name}", architecture, self._submission)
        self._vendor, self._replays = vendor, Replays(artifacts.signature)
        self._latest: Gpu | None = None

    def home(self) -> Gpu:
        return self._latest or current_gpu(self._vendor)

    def _submission(self, args: Sequence[object]) -> Submission:
        tensors = given_tensors(self.signature, args)
        places = (place for place in map(place_of, tensors) if place and place.vendor == self._vendor)
        gpu = gpu_at(place) if (place := next(places, None)) else current_gpu(self._vendor)
        if not gpu.runs(self.architecture):
            problem = f"{self.signature.function.name} is compiled for {self.architecture.name}, which {gpu} cannot run"
            raise DeviceError(problem, f'Use target="{self._vendor}", which compiles for the GPU of each call.')
        return Submission(gpu, self.architecture, tensors)

    def recover(self, status: int, args: Sequence[object]) -> Any:
        submission = self._submission(args)
        try:
            call = BoundCall(self.signature, args, submission.view, submission.wanted)
            result = self._run_on(submission, call, args)
        finally:
            submission.finish()
        self.launch, self._latest = self._replays.learn(args, call, submission) or self.launch, submission.gpu
        return result
