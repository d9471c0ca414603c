"""From an operator's call to its kernel's.

A planner checks the arguments and chooses a program, once for each combination of shapes, strides and options. Later
calls find its plan by a dictionary look-up. Plans are many and cheap; the kernels behind them are few.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import starmap
from numbers import Integral
from typing import Any

import numpy as np

from tilewright.analysis.dependences import may_be_alike
from tilewright.analysis.ownership import reads_before_writing
from tilewright.caching import BoundedCache, cached_property
from tilewright.config import is_set, target_setting
from tilewright.dynamo import in_graph
from tilewright.errors import ArgumentError, CompileError
from tilewright.ir.schedule import Schedule, changed_schedule
from tilewright.ir.statements import Function
from tilewright.jit.kernel import JITKernel, deferring
from tilewright.ops import families
from tilewright.ops.operands import Operand, Parameter, Shape, row_major, show
from tilewright.ops.tiles import GpuTraits, Tile
from tilewright.passes.merge_aliases import specialize
from tilewright.profiling.hardware import Site
from tilewright.runtime.arrays import NamedLibrary, Step, is_masked_array, is_torch, layout_key, library_of, place_of
from tilewright.runtime.autograd import is_plain_call, recorded
from tilewright.runtime.target import architecture_named, concrete_target, gpu_of, is_amd, is_gpu, resolve_target
from tilewright.runtime.views import Unusable, is_broadcast
from tilewright.targets.host.signature import Signature
from tilewright.tuning import file
from tilewright.tuning.file import argument_list, configured_path, spelled, tensor_type

FLOATS = ("float32", "float16", "bfloat16")

Plan = Callable[..., Any]
"""Takes the tensors, `out` and the call's scalars, and gives the result."""
Planner = Callable[..., Plan]

_plans = BoundedCache[Hashable, Plan](4096)

call_watchers: list[Callable[[Call], None]] = []
"""Each is shown every call that is about to be planned."""

_wanted: ContextVar[list[JITKernel] | None] = ContextVar("wanted", default=None)


def kernels_for(call: Callable[[], object]) -> list[JITKernel]:
    """The kernels that the operators in `call` would run, not yet compiled, for `compile_all`.

    The operators only allocate their results, and no tensor is written.
    """
    token = _wanted.set(kernels := list[JITKernel]())
    try:
        with deferring():
            call()
    finally:
        _wanted.reset(token)
    return kernels


@in_graph("operator")
def dispatch(
    name: str,
    planner: Planner,
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    out: Any,
    target: Any,
    scalars: tuple[Any, ...] = (),
) -> Any:
    """`scalars` are the kernel's last arguments. Unlike an option, one may change with no new plan."""
    if _wanted.get() is not None:
        dry = _DryCall(name, planner, tensors, options, out, target, scalars)
        return planner(dry, *options)(tensors, out, *scalars)
    key: Hashable
    try:
        outs = out is None or (tuple(map(layout_key, out)) if type(out) is tuple else layout_key(out))
        key = (name, options, target, target_setting(), outs, *map(layout_key, tensors))
        plan = _plans.get(key)
    except (AttributeError, TypeError, RuntimeError):  # Not a tensor, or an option with no hash: the planner decides.
        key = plan = None
    if plan is None:
        call = Call(name, planner, tensors, options, out, target, scalars)
        for watcher in call_watchers:
            watcher(call)
        plan = planner(call, *options)
        if is_torch(tensors[0]):
            plan = partial(_recorded, name, plan)
        if key is not None:
            _plans.put(key, plan)
    return plan(tensors, out, *scalars)


def _recorded(name: str, plan: Plan, tensors: tuple[Any, ...], out: Any, *scalars: object) -> Any:
    """Records the operator's own arguments with autograd. The kernel sees only views and copies of them."""
    outs = () if out is None else out if type(out) is tuple else (out,)
    if is_plain_call((*tensors, *outs)):
        return plan(tensors, out, *scalars)
    return recorded(name, tensors, outs, lambda: outs, partial(plan, tensors, out, *scalars))


class _OverlapError(Exception):
    """An operator's kernel cannot work in place on these arguments."""


class _OperatorSignature(Signature):
    """An operator's results are as if it read all of its inputs first, whatever they overlap."""

    def __init__(self, function: Function, out_idx: object) -> None:
        super().__init__(function, out_idx)
        # It reads only the scratch that it has written, which may depend on the data and so cannot be proved.
        self.zeroed = set()
        self._is_safe = cache(self._prove_safe)

    def admit(self, aliasing: int) -> None:
        if not self._is_safe(aliasing):
            raise _OverlapError

    def _prove_safe(self, aliasing: int) -> bool:
        aliases = dict(self.guards.aliases(aliasing))
        if not aliases or not self.written.isdisjoint(aliases) or not all(starmap(may_be_alike, aliases.items())):
            return False
        if not specialize(self.function, overlapping=True, aliases=aliases.items()).disjoint:
            return False
        return all(reads_before_writing(self.function, source, target) for source, target in aliases.items())


class _OperatorKernel(JITKernel):
    _signature_type = _OperatorSignature

    def compile_for(self, tensors: Sequence[object]) -> None:
        """With no target named, a kernel would wait for its first call."""
        self._executable_for(tensors)


@lru_cache(1024)
def compiled(
    program: Callable[..., Any], parameters: tuple[Hashable, ...], target: str | None, schedule: Schedule
) -> _OperatorKernel:
    return _OperatorKernel(program(*parameters), target=target, schedule=schedule)


def gpu_traits(target: str, tensors: Sequence[object]) -> GpuTraits:
    """Those of a concrete target, and of the GPU that the tensors are on, if they are."""
    found, device = architecture_named(target.partition(":")[2]), gpu_of(tensors)
    multiprocessors = (device.properties if device else found).multiprocessors
    return GpuTraits(is_amd(target), found.name == "sm_90a", found.max_shared_bytes, multiprocessors)


class Call:
    """One call, as its planner sees it."""

    compiles_siblings = True

    def __init__(
        self,
        name: str,
        planner: Planner,
        tensors: tuple[Any, ...],
        options: tuple[Any, ...],
        out: Any,
        target: object,
        scalars: tuple[Any, ...] = (),
    ) -> None:
        self.name, self.planner, self.tensors, self.options = name, planner, tensors, options
        self.out, self.target, self.scalars = out, resolve_target(target), scalars
        self._inputs: list[Operand | None] = []
        self._outputs: list[Operand] = []

    @property
    def on_gpu(self) -> bool:
        return is_gpu(self.target) if self.target else bool(place_of(self.tensors[0]))

    @cached_property
    def gpu(self) -> GpuTraits | None:
        return gpu_traits(concrete_target(self.target, self.tensors), self.tensors) if self.on_gpu else None

    @property
    def library(self) -> NamedLibrary:
        """The library of all the arguments, once `inputs` has checked them."""
        library = library_of(self.tensors[0])
        assert isinstance(library, NamedLibrary)
        return library

    def error(self, problem: str, remedy: str = "") -> ArgumentError:
        return ArgumentError(f"{self.name}: {problem}", remedy)

    def inputs(self, names: str, dtypes: Sequence[str] = FLOATS, *, any_dtype: str = "") -> list[Any]:
        """An operand for each tensor. All not in `any_dtype` have one dtype. A name that ends in "?" may be None."""
        for name, tensor in zip(names.split(), self.tensors, strict=True):
            is_absent = tensor is None and name.endswith("?")
            self._inputs.append(None if is_absent else self._describe(name.removesuffix("?"), tensor))
        first, *others = filter(None, self._inputs)
        self.require_dtype(first, *dtypes)
        for other in others:
            if other.dtype != first.dtype and other.name not in any_dtype.split():
                raise self.error(
                    f"`{first.name}` is {first.dtype} and `{other.name}` is {other.dtype}", "Give them one dtype."
                )
        return self._inputs

    def _describe(self, name: str, tensor: Any) -> Operand:
        """Strides that no kernel takes, such as negative ones, and a lazy negation make it a staged operand."""
        library, kind = library_of(tensor), type(tensor).__name__
        if not isinstance(library, NamedLibrary) or not library.is_dense(tensor):
            raise self.error(f"`{name}`: expected a NumPy array or a dense PyTorch or CuPy one, got {kind}")
        # Even with nothing masked, since a plan serves every array of one type and layout.
        if is_masked_array(tensor):
            raise self.error(f"`{name}` is a masked array, whose mask would be ignored", "Use `.filled(value)`.")
        if (place := library.whereabouts(tensor)) != (first := self.library.whereabouts(self.tensors[0])):
            raise self.error(f"`{name}` is {place}, but the first argument is {first}")
        shape, strides, dtype = library.layout(tensor)
        return Operand(name, shape, row_major(shape) if strides is None else strides, dtype, is_staged=strides is None)

    def require(self, operand: Operand | None, shape: Shape, meaning: str) -> None:
        if operand and operand.shape != shape:
            raise self.error(f"`{operand.name}` is {show(operand.shape)}, and should be {show(shape)}: {meaning}")

    def require_dtype(self, operand: Operand | None, *dtypes: str) -> None:
        if operand and operand.dtype not in dtypes:
            raise self.error(f"`{operand.name}` is {operand.dtype}", f"It takes {', '.join(dtypes)}.")

    def require_flag(self, name: str, value: object) -> None:
        if not isinstance(value, Integral | np.bool_) or value not in (True, False):
            raise self.error(f"`{name}`: expected True or False, got {value!r}")

    def outputs(self, usual_dtype: str, in_float32: str = "", /, **shapes: Shape) -> list[Operand]:
        """The results, as `out` has them or as they will be allocated. With several, `out` is a tuple.

        `torch.compile` runs a planner up to here with symbolic sizes, so until then it should only check its call.
        """
        if self.out is not None and len(shapes) > 1 and (type(self.out) is not tuple or len(self.out) != len(shapes)):
            raise self.error(f"`out`: expected a tuple ({', '.join(shapes)})")
        for position, (name, shape) in enumerate(shapes.items()):
            dtype = "float32" if name == in_float32 else usual_dtype
            result = Operand(name, shape, row_major(shape), dtype)
            if self.out is not None:
                result = self._describe(name, self.out[position] if len(shapes) > 1 else self.out)
                self.require(result, shape, "the result's shape")
                if result.dtype != dtype:
                    raise self.error(f"`{name}` is {result.dtype}, and the result is {dtype}")
                if result.size and is_broadcast(result.shape, result.strides):
                    raise self.error(f"`{name}` is a broadcast view, whose elements share memory")
            self._outputs.append(result)
        return self._outputs

    @property
    def arguments(self) -> str:
        return described(self._inputs, self.planner, self.options)

    @property
    def site(self) -> Site:
        return Site.of(self.target, self.tensors)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """What the tuning file has for this call, if there is one."""
        path = configured_path()
        return stored_config(path, self.name, self.arguments, self.site) if path else {}

    def tile(self, own: Tile, free: str) -> Tile:
        """The tuned tile, or else `own`. The program must be right for any value of the sizes named in `free`."""
        return own._replace(**{name: self.config[name] for name in (*free.split(), "threads") if name in self.config})

    def kernel(self, program: Callable[..., Any], *parameters: Hashable) -> JITKernel | None:
        """None where the results are empty."""
        if not any(result.size for result in self._outputs):
            return None
        reach = max(
            (n for found in (*self._inputs, *self._outputs) if found for n in (found.size, *found.strides)), default=0
        )
        if reach >= 1 << 31:
            parameters = tuple(replace(p, index_type="int64") if isinstance(p, Parameter) else p for p in parameters)
        return self._compiled(program, parameters, changed_schedule(Schedule(), self.config.get("schedule")))

    def kernel_of_family(
        self,
        program: Callable[..., Any],
        common: families.Parameters,
        choose: families.Choose,
        *counts: int,
        fixed: Hashable = None,
    ) -> JITKernel | None:
        """For a program whose last parameters, `choose(*counts)`, depend on a token count or a batch size.

        `fixed` is whatever else they depend on that `common` does not show.
        """
        rounded = list(map(families.rounded, counts))
        kernel = self.kernel(program, *common, *(choice := choose(*rounded)))
        is_new_choice = self.history("choice", program, common, fixed).varies(choice, is_a_count=True)
        # The last token of a longer sequence differs from a lone one only in its strides.
        is_new_count = self.history(program, common, fixed).varies((counts, self._inputs[0]), is_a_count=1 in counts)
        if is_new_choice or is_new_count:
            self.compile_family(program, common, starmap(choose, families.all_counts(len(counts))), fixed)
        return kernel

    def history(self, *key: Hashable) -> families.History:
        """That of the calls for this target that have the same key."""
        return families.history(self.target, self.gpu, *key)

    def compile_family(
        self,
        program: Callable[..., Any],
        common: families.Parameters,
        choices: Iterable[families.Parameters],
        fixed: Hashable = None,
    ) -> None:
        """Compiles a kernel for each of the `choices` of the last parameters, the first time that it is asked to."""
        family = self.history(program, common, fixed)
        may_compile = self.compiles_siblings and not is_set("TILEWRIGHT_FORBID_COMPILE") and not self.config
        if may_compile and not family.is_compiled and any(result.size for result in self._outputs):
            family.is_compiled = True
            for choice in dict.fromkeys(choices):
                self._compile_ahead(compiled(program, (*common, *choice), self.target, Schedule()))

    def _compile_ahead(self, kernel: _OperatorKernel) -> None:
        kernel.compile_for(self.tensors)

    def _compiled(self, program: Callable[..., Any], parameters: tuple[Hashable, ...], schedule: Schedule) -> JITKernel:
        return compiled(program, parameters, self.target, schedule)

    def plan(self, run: Callable[..., Any] | None, views: Sequence[Operand | None], *constants: object) -> Plan:
        """`run` takes these views of the inputs and outputs, the constants and the scalars. With no work it is None."""
        example, count = self.tensors[0], len(self._inputs)
        steps = [
            (position, step)
            for position, (given, view) in enumerate(zip((*self._inputs, *self._outputs), views, strict=True))
            if given and view
            for step in self._steps(given, view, is_input=position < count)
        ]
        allocators = [self.library.allocator(example, result.shape, result.dtype) for result in self._outputs]
        is_single = len(allocators) == 1

        def launch(tensors: tuple[Any, ...], out: Any, *scalars: object) -> Any:
            if out is None:
                out = allocators[0]() if is_single else tuple(map(operator.call, allocators))
            arguments = [*tensors, out] if is_single else [*tensors, *out]
            if run is not None:
                for position, step in steps:
                    arguments[position] = step(arguments[position])
                run(*arguments, *constants, *scalars)
            return out

        if self.out is None:
            return launch
        return self._into_out(launch, is_staged=any(view and view.is_staged for view in views[count:]))

    def _steps(self, given: Operand, view: Operand, *, is_input: bool) -> Iterator[Step]:
        """How an argument becomes the view that the kernel takes."""
        library, is_copied = self.library, view.is_staged and is_input
        if is_copied:
            yield partial(_naming, self.name, given.name, library.contiguous)
            yield library.reshaper((given.size,))  # An axis of one element may have kept a stride that no kernel takes.
        if view.shape != given.shape or is_copied:
            yield library.reshaper(view.shape)
        if view.dtype != given.dtype:
            dtype = library.dtype(self.tensors[0], view.dtype)
            yield partial(
                _naming, self.name, given.name, partial(library.reinterpreted, dtype=dtype, is_written=not is_input)
            )

    def _into_out(self, launch: Plan, *, is_staged: bool) -> Plan:
        """Where the kernel cannot take `out`'s strides or its overlap, compute into a new array and copy that."""
        is_single, is_numpy = len(self._outputs) == 1, isinstance(self.tensors[0], np.ndarray)
        again = partial(dispatch, self.name, self.planner, options=self.options, out=None, target=self.target)
        name, names, assign = self.name, [result.name for result in self._outputs], self.library.assign

        def run(tensors: tuple[Any, ...], out: Any, *scalars: object) -> Any:
            targets = (out,) if is_single else out
            for position, target in enumerate(targets if is_numpy else ()):
                if not target.flags.writeable:
                    raise ArgumentError(f"{name}: `{names[position]}` is read-only")
            if not is_staged:
                try:
                    return launch(tensors, out, *scalars)
                except _OverlapError:
                    pass
            found = again(tensors, scalars=scalars)
            for label, target, result in zip(names, targets, (found,) if is_single else found, strict=True):
                _naming(name, label, assign, target, result)
            return out

        return run


class _DryCall(Call):
    """Notes the kernels that it would run."""

    def _compile_ahead(self, kernel: JITKernel) -> None:
        wanted = _wanted.get()
        assert wanted is not None
        wanted.append(kernel)

    def _compiled(self, program: Callable[..., Any], parameters: tuple[Hashable, ...], schedule: Schedule) -> JITKernel:
        self._compile_ahead(kernel := super()._compiled(program, parameters, schedule))
        return kernel

    def plan(self, run: Callable[..., Any] | None, views: Sequence[Operand | None], *constants: object) -> Plan:
        return super().plan(None, views)

    def _into_out(self, launch: Plan, *, is_staged: bool) -> Plan:
        def run(tensors: tuple[Any, ...], out: Any, *scalars: object) -> Any:
            if is_staged:
                dispatch(self.name, self.planner, tensors, self.options, None, self.target, scalars)
            return out

        return run


def _naming(operator_name: str, name: str, step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except Unusable as what:
        raise ArgumentError(f"{operator_name}: `{name}` is {what}") from None


_SIZES = ("rows", "columns", "depth", "threads")


def described(inputs: Iterable[Operand | None], planner: Callable[..., Any], options: Sequence[Any]) -> str:
    """A call's arguments, as the file spells them. An option that has a default in the planner is not tuned for."""
    tensors = [(x.name, tensor_type(x.dtype, x.shape, None if x.is_contiguous else x.strides)) for x in inputs if x]
    names = [p.name for p in inspect.signature(planner).parameters.values() if p.default is p.empty][1:]
    values = (value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value for value in options)
    named = ((name, spelled(value)) for name, value in zip(names, values, strict=False) if value is not None)
    return argument_list([*tensors, *named])


def stored_config(path: str, operator: str, arguments: str, site: Site) -> Mapping[str, Any]:
    entry = file.read(path).get(file.Key(f"ops.{operator}", arguments, site.hardware()))
    if entry is None:
        return {}
    try:
        changed_schedule(Schedule(), entry.config.get("schedule"))
        for name, value in entry.config.items():
            if name != "schedule" and (name not in _SIZES or type(value) is not int or value < 1):
                raise CompileError(f'"{name}": {spelled(value)} is not a size of a tile')
    except CompileError as error:
        problem = f"the tuning file {path} has a bad entry for {operator}({arguments}): {error.problem}"
        raise ArgumentError(problem, "Mend it, or run `tilewright tune --again`.") from None
    return entry.config
