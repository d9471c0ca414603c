"""A small GPT-2-shaped transformer's forward pass on `tilewright.ops`, against the same model in PyTorch."""

import statistics
import time

import torch
from torch import nn

from tilewright import ops


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def split(self, qkv):
        """Queries, keys and values as (batch, head, sequence, dim) views."""
        return qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        heads = nn.functional.scaled_dot_product_attention(*self.split(self.qkv(self.norm1(x))), is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, vocabulary, context, width, heads, layers):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks, self.norm = nn.Sequential(*(Block(width, heads) for _ in range(layers))), nn.LayerNorm(width)

    def forward(self, tokens):
        x = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        return self.norm(self.blocks(x)) @ self.words.weight.T


def linear(x, layer, activation=None):
    return ops.matmul(x, layer.weight.T, bias=layer.bias, activation=activation)


def norm(x, layer):
    return ops.layer_norm(x, layer.weight, layer.bias, layer.eps)


def forward(model, tokens):
    """The same model's logits. PyTorch only holds the weights and looks up the tokens."""
    x = ops.add(model.words(tokens), model.places.weight[: tokens.shape[1]])
    for block in model.blocks:
        heads = torch.empty_like(x)
        side_by_side = heads.unflatten(-1, (block.heads, -1)).transpose(1, 2)
        ops.attention(*block.split(linear(norm(x, block.norm1), block.qkv)), causal=True, out=side_by_side)
        x = ops.add(x, linear(heads, block.mix))
        x = ops.add(x, linear(linear(norm(x, block.norm2), block.up, "gelu"), block.down))
    return ops.matmul(norm(x, model.norm), model.words.weight.T)


def milliseconds(run, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main(vocabulary=8192, context=512, width=384, heads=6, layers=4, repeats=9):
    torch.manual_seed(0)
    model = Transformer(vocabulary, context, width, heads, layers).requires_grad_(False)
    tokens = torch.randint(vocabulary, (2, context))
    logits, expected = forward(model, tokens), model(tokens)
    torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-5 * expected.abs().max().item())
    ours, theirs = milliseconds(lambda: forward(model, tokens), repeats), milliseconds(lambda: model(tokens), repeats)
    print(f"the logits of {tokens.numel()} tokens match PyTorch's: {ours:.1f} ms, against its {theirs:.1f} ms")


if __name__ == "__main__":
    main()
