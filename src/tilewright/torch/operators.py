"""Defines operators in PyTorch's dispatcher, with their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C import _any_requires_grad, _are_functorch_transforms_active
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling

from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import observer_test
from tilewright.runtime.autograd import refusal_operator, without_backward

Keep = Callable[[Any, Any], tuple[Any, ...]]
"""Takes autograd's context and an operator's output, and gives what the backward pass needs of that."""

_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple})
_is_observed = observer_test()


def keep_results(_: Any, output: Any) -> tuple[Any, ...]:
    return output if type(output) is tuple else (output,)


class Operator:
    """A custom operator. `backward(grad, result, *args)` gets None for a result that `keep` does not keep."""

    def __init__(
        self,
        name: str,
        schema: str,
        run: Callable[..., Any],
        infer: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        *,
        mutated: Sequence[str] = (),
        keep: Keep | None = None,
    ) -> None:
        self._name, self._run, self._backward, self._keep = name, run, backward, keep
        self.registered = torch.library.custom_op(name, self._run_registered, mutates_args=mutated, schema=schema)
        self.registered.register_fake(infer)
        overload, self._apply = self.registered._opoverload, self.registered
        if backward:
            arguments = overload._schema.arguments
            self._tensor_positions = [n for n, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
            self.registered.register_autograd(self._differentiate, setup_context=self._save)
            self._apply = self._autograd_function()
        elif mutated:
            refuse_gradients(self.registered._lib, overload, name)  # That library ends if the name is defined again.

    def call(self, *args: Any) -> Any:
        """With all of its arguments."""
        if _needs_dispatcher(args):
            return self.registered(*args)
        return self._apply(*args) if _any_requires_grad(*args) and torch.is_grad_enabled() else self._run(*args)

    def _run_registered(self, *args: Any) -> Any:
        # PyTorch takes a custom operator's forward derivative to be zero, and has no public way to see a tangent here.
        if getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0:
            raise ArgumentError(f"{self._name}: it has no forward-mode derivative", "Differentiate it with `backward`.")
        return self._run(*args)

    def _autograd_function(self) -> Any:
        def forward(ctx: Any, *args: Any) -> Any:
            output = self._run(*args)
            self._save(ctx, args, output)
            return output

        members = {"forward": staticmethod(forward), "backward": staticmethod(self._differentiate)}
        function: Any = type(self._name.replace("::", "_"), (torch.autograd.Function,), members)
        # The override only serves torch.func, and is slow.
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options, tensors = (options := list(inputs)), []
        for position in self._tensor_positions:
            tensors.append(options[position])
            options[position] = None
        ctx.save_for_backward(*tensors, *(self._keep(ctx, output) if self._keep else ()))

    def _differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        assert self._backward
        args, saved = list(ctx.options), ctx.saved_tensors
        for position, tensor in zip(self._tensor_positions, saved, strict=False):
            args[position] = tensor
        results = saved[len(self._tensor_positions) :] or (None,)
        found = self._backward(*((grads[0], results[0]) if len(grads) == 1 else (grads, results)), *args)
        found = tuple(found) if isinstance(found, tuple | list) else (found,)
        if len(found) != len(args):
            raise ArgumentError(
                f"{self._name}: `backward` gave {len(found)} gradients for {len(args)} arguments",
                "Give None for an argument that has none.",
            )
        return found


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether more than autograd may have to see a call. The dispatcher takes longer than a small kernel."""
    return bool(
        is_dynamo_compiling()
        or not _ORDINARY.issuperset(map(type, args))
        or getattr(args[0], "is_meta", True)
        or _is_observed()
        or _are_functorch_transforms_active()
    )


def is_unseen(*args: Any) -> bool:
    """Whether PyTorch has no need to know of a call with these arguments."""
    return not (_needs_dispatcher(args) or (_any_requires_grad(*args) and torch.is_grad_enabled()))


def wants_gradient(*arguments: Any) -> bool:
    """Unlike `_any_requires_grad`, which is quicker, Dynamo can trace it."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if getattr(argument, "requires_grad", False):
                return True
    return False


def refuse_gradients(library: Any, overload: Any, name: str) -> None:
    """Autograd treats the operator as a plain kernel. PyTorch would leave a written argument with its old history."""
    positions = [position for position, argument in enumerate(overload._schema.arguments) if argument.is_write]

    def below_autograd(args: tuple[Any, ...], *, shows_writes: bool) -> Any:
        with torch._C._AutoDispatchBelowAutograd(), torch.set_grad_enabled(shows_writes):
            return overload(*args)

    def run(*args: Any) -> Any:
        sources, targets = [arg for arg in args if isinstance(arg, torch.Tensor)], [args[n] for n in positions]
        for target in (target for target in targets if isinstance(target, FakeTensor)):
            from tilewright.torch.dynamo.tracer import guard_leaves  # It loads Dynamo, which takes a second.

            guard_leaves(target)
        shows_writes = torch.is_grad_enabled() and any(map(_must_show_write, targets))
        return without_backward(name, sources, targets, partial(below_autograd, args, shows_writes=shows_writes))

    refusal_operator()  # A backward graph from PyTorch's disk cache names it, and is not traced again.
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(overload, run, key)


def _must_show_write(target: Any) -> bool:
    """AOTAutograd leaves a graph's input its old history if it is written with gradients off, as suits a leaf."""
    if not isinstance(target, FunctionalTensor):
        return False
    given = torch._from_functional_tensor((target if target._base is None else target._base).elem)
    return not (given.is_leaf and given.requires_grad)


def schema_of(kinds: Sequence[str], written: Sequence[int], result_count: int) -> str:
    """For arguments named by their positions, and results that are tensors."""
    params = (f"{kind}{f'(a{n}!)' if n in written else ''} arg{n}" for n, kind in enumerate(kinds))
    results = ", ".join(["Tensor"] * result_count)
    return f"({', '.join(params)}) -> " + (results if result_count == 1 else f"({results})")


def as_returned(results: Sequence[Any]) -> Any:
    """What the dispatcher expects of an operator with these results."""
    return results[0] if len(results) == 1 else tuple(results) or None
