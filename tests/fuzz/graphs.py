"""Random PyTorch functions, compiled by the backend and compared with eager mode, forward and backward.

python -m fuzz.graphs --seeds 0 200 [--target sim:sm_80]
"""

import argparse
import random
import traceback

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 6, 7, 7, 7, 16, 20, 70)
VARYING, OTHER_SIZE = 7, 11
"""A dynamic graph is called again with the one in place of the other."""


class Writer:
    """Each line is run as it is written, so that the next one can suit its shapes."""

    def __init__(self, seed):
        self.random, self.lines, self.inputs = random.Random(seed), [], {}
        self.values = {"torch": torch, "F": F}
        self.names = [self.input([self.size() for _ in range(self.random.randint(1, 4))])]
        for _ in range(self.random.randint(3, 12)):
            self.step()

    def size(self):
        return self.random.choice(SIZES)

    def input(self, shape):
        name, order = f"x{len(self.inputs)}", list(range(len(shape)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        self.inputs[name] = list(shape), order, self.random.choice([0, 0, 0, 1])
        self.values[name] = tensor(*self.inputs[name])
        return name

    def like(self, shape):
        """Something that broadcasts to a shape."""
        pick = self.random.random
        fitting = [name for name in self.names if self.values[name].shape == tuple(shape)]
        if fitting and pick() < 0.6:
            return self.random.choice(fitting)
        return self.input([size if pick() < 0.7 else 1 for size in shape][int(pick() ** 3 * len(shape)) :])

    def step(self):
        name = self.names[-1] if self.random.random() < 0.7 else self.random.choice(self.names)
        shape = list(self.values[name].shape)
        kinds = (self.pointwise, self.view, self.movement, self.reduction, self.product) if shape else (self.pointwise,)
        text = self.random.choice(kinds)(name, shape)()
        try:
            value = eval(text, self.values)
        except (RuntimeError, IndexError, ValueError):
            return
        if 0 < value.numel() < 100_000 and value.dim() <= 5:
            self.names.append(new := f"v{len(self.names)}")
            self.values[new] = value
            self.lines.append(f"{new} = {text}")

    def dim(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def pool(self):
        """Its taps, strides and padding, whether it rounds up, and whether the padding counts."""
        taps, strides = ([self.random.randint(1, most) for _ in "hw"] for most in (4, 3))
        padding = [self.random.randint(0, count // 2) for count in taps]
        return f"{taps}, {strides}, {padding}, {self.random.random() < 0.3}, {self.random.random() < 0.5}"

    def pointwise(self, x, shape):
        return self.random.choice(
            [
                lambda: f"{x}.{self.random.choice(['sin', 'tanh', 'relu', 'sigmoid', 'abs', 'neg', 'clone'])}()",
                lambda: f"F.{self.random.choice(['gelu', 'silu', 'softplus'])}({x})",
                lambda: f"{x} {self.random.choice('+-*')} {self.like(shape)}",
                lambda: f"{self.like(shape)} * {x} + 0.5",
                lambda: f"torch.where({self.input(shape[-1:])} > 0, {x}, {self.like(shape)})",
                lambda: f"{x} * torch.arange({x}.shape[-1]).cos()",
                lambda: f"{x} / {x}.numel()",
            ]
        )

    def view(self, x, shape):
        pick, dim = self.random.choice, self.dim(shape)
        return pick(
            [
                lambda: f"{x}.permute({self.random.sample(range(len(shape)), len(shape))})",
                lambda: f"{x}.transpose({dim}, {self.dim(shape)}).contiguous()",
                lambda: f"{x}.flatten({dim}, {self.dim(shape)})",
                lambda: f"{x}.unflatten({dim}, {pick([(2, -1), (-1, 2), (3, -1), (-1, 4)])})",
                lambda: f"{x}.reshape({pick([2, 3, 4])}, -1)",
                lambda: f"{x}[{':, ' * (dim % len(shape))}{pick(['1:', ':-1', '::2', '-3:', '1::3', '0', '-1'])}]",
                lambda: f"{x}.chunk(2, {dim})[-1]",
                lambda: f"{x}.unsqueeze({dim}).expand(2, *{x}.unsqueeze({dim}).shape)",
            ]
        )

    def movement(self, x, shape):
        dim = self.dim(shape)
        return self.random.choice(
            [
                lambda: f"torch.cat([{x}, {self.like(shape)}.expand_as({x}), -{x}], {dim})",
                lambda: f"torch.cat({x}.chunk(2, {dim})[::-1], {dim})",
                lambda: (
                    f"F.pad({x}, {[self.random.randint(-1, 2) for _ in range(2 * min(len(shape), 2))]}, value=0.25)"
                ),
                lambda: f"{x}.flip({dim})",
                lambda: f"{x}.roll({self.random.randint(-4, 4)}, {dim})",
                lambda: f"{x}.repeat({[self.random.choice([1, 1, 2, 3]) for _ in shape]})",
                lambda: f"{x}.repeat_interleave({self.random.randint(2, 3)}, {dim})",
                lambda: f"{x}.tril()",
                lambda: f"{x}.cumsum({dim})",
                lambda: f"F.max_pool2d({x}.tanh() + {self.input(shape)}, 3, 2, 1)",
                lambda: f"F.avg_pool2d({x}, {self.pool()})",
            ]
        )

    def reduction(self, x, shape):
        dims = self.random.sample(range(len(shape)), self.random.randint(1, min(len(shape), 2)))
        keeps = self.random.random() < 0.5
        return self.random.choice(
            [
                lambda: f"{x}.{self.random.choice(['sum', 'mean'])}({dims}, {keeps})",
                lambda: f"({x} + {self.input(shape)}).amax({dims}, {keeps})",
                lambda: f"{x} - {x}.mean({dims}, True)",
                lambda: f"{x}.var({dims}, correction=0, keepdim={keeps})",
                lambda: f"{x}.softmax({dims[0]})",
                lambda: f"F.layer_norm({x}, {x}.shape[-1:], {self.input(shape[-1:])}, eps=0.1)",
                lambda: f"F.group_norm({x}, {self.random.randint(1, 4)}, {self.input(shape[1:2])}, eps=0.1)",
                lambda: f"F.batch_norm({x}, None, None, training=True, eps=0.1)",
            ]
        )

    def product(self, x, shape):
        pick, n, channels = self.random.choice, self.size(), shape[1 % len(shape)]
        groups = pick([count for count in (1, 1, 2, channels) if channels % count == 0])
        filters, taps = groups * pick([1, 1, 3, 18] if groups > 1 else [5, 16]), pick([1, 3])
        options = f"stride={pick([1, 1, 2])}, padding={pick([0, 1])}, groups={groups}"

        def convolution():
            weight = self.input([filters, channels // groups, *[taps] * (len(shape) - 2)])
            return f"F.conv{len(shape) - 2}d({x}, {weight} / 4, {self.input([filters])}, {options})"

        def transposed_convolution():
            weight = self.input([channels, filters // groups, *[taps + 1] * (len(shape) - 2)])
            return f"F.conv_transpose{len(shape) - 2}d({x}, {weight} / 4, {self.input([filters])}, {options})"

        return pick(
            [
                lambda: f"F.linear({x}, {self.input([n, shape[-1]])} / 4, {self.input([n])})",
                lambda: f"{x} @ {self.input([*shape[:-2], shape[-1], n])}",
                lambda: f"({x} @ {x}.transpose(-1, -2)) / {x}.shape[-1]",
                *[convolution, convolution, transposed_convolution] * (len(shape) in (3, 4)),
            ]
        )

    def source(self):
        results = sorted({self.names[-1], *self.random.choices(self.names, k=self.random.randint(0, 2))})
        return "\n    ".join([f"def graph({', '.join(self.inputs)}):", *self.lines, f"return [{', '.join(results)}]"])


def tensor(shape, order, margin):
    """With its dimensions in this order in memory, and a margin around them."""
    whole = torch.empty_permuted([size + margin for size in shape], order).normal_()
    return whole[tuple(slice(margin, None) for _ in shape)]


def outcome(function, inputs, is_training):
    """The results, and then the gradients."""
    with torch.set_grad_enabled(is_training):
        results = function(*inputs)
    if not is_training:
        return results
    weights = (torch.arange(x.numel()).sin().reshape(x.shape).to(x.dtype) for x in results)
    gradients = torch.autograd.grad(results, inputs, list(weights), materialize_grads=True)
    return [x.detach() for x in (*results, *gradients)]


def check(seed, target=None):
    torch.manual_seed(seed)
    torch.compiler.reset()
    writer = Writer(seed)
    exec(source := writer.source(), names := {"torch": torch, "F": F})
    is_training, is_dynamic = writer.random.random() < 0.5, writer.random.random() < 0.3
    options = {"target": target, "freeze": not is_training and not is_dynamic}
    compiled = torch.compile(names["graph"], backend="tilewright", dynamic=is_dynamic, options=options, fullgraph=True)
    for size in (VARYING, OTHER_SIZE)[: 1 + is_dynamic]:
        inputs = [
            tensor([size if n == VARYING else n for n in shape], *rest) for shape, *rest in writer.inputs.values()
        ]
        if options["freeze"]:
            inputs[1:] = map(torch.nn.Parameter, inputs[1:])
        inputs = [x.requires_grad_(is_training) for x in inputs]
        try:
            eager = outcome(names["graph"], inputs, is_training)
        except RuntimeError:
            assert size == OTHER_SIZE
            return
        exact = outcome(names["graph"], [x.double() for x in inputs], is_training)
        try:
            for found, near, right in zip(outcome(compiled, inputs, is_training), eager, exact, strict=True):
                assert found.dtype == near.dtype
                slack = 1e-4 * max(right.abs().max(), 1) + 10 * (near - right).abs().max()
                torch.testing.assert_close(found.double(), right, rtol=0, atol=float(slack))
        except Exception as error:
            error.add_note(f"seed {seed}, {is_training=}, {is_dynamic=}, {writer.inputs}\n{source}")
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, required=True)
    parser.add_argument("--target")
    args, failures = parser.parse_args(), 0
    for seed in range(*args.seeds):
        try:
            check(seed, args.target)
        except Exception:
            failures += 1
            print(traceback.format_exc(limit=-4), flush=True)
    print(f"{failures} of {len(range(*args.seeds))} failed")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
