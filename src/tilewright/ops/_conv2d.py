"""Direct convolution of NHWC images."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._matmul import plan_gemm
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import ACTIVATIONS, check_activation
from tilewright.ops.gemm import activate, launch_gemm
from tilewright.ops.narrow_groups import NarrowConvolution, is_narrow
from tilewright.ops.operands import Parameter, Shape, show
from tilewright.ops.splits import Split, split_k
from tilewright.ops.windows import Window

Pair = int | tuple[int, int] | list[int]


def conv2d(
    x: Any,
    w: Any,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    bias: Any = None,
    activation: str | None = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """`activation(x ⋆ w + bias)`, as PyTorch's `conv2d` has it, but with other layouts.

    `x` and the result are (batch, height, width, channels); `w` is (height, width, channels / groups, filters).
    """
    options = tuple(tuple(pair) if type(pair) is list else pair for pair in (stride, padding, dilation))
    return dispatch("conv2d", _plan, (x, w, bias), (*options, groups, activation), out, target)


class Geometry(NamedTuple):
    """An image's row is one axis, and `across` counts its elements. A tap reads a `run` of them.

    Taps side by side that make one run count as one long tap. A step of the reduction takes `fold` taps at once.
    """

    down: Window
    across: Window
    size: tuple[int, int]
    run: int
    fold: tuple[int, int]
    groups: int
    taps: tuple[int, int]
    """How many steps there are, down and across, for each stretch of K."""

    @classmethod
    def of(
        cls, may_fold: bool, down: Window, across: Window, size: tuple[Any, Any], filter_shape: Shape, groups: int
    ) -> "Geometry":
        """`size` is the result's height and width, and `filter_shape` is (height, width, channels / groups)."""
        height, width, depth = filter_shape
        is_dense = groups == 1 and across.dilation == 1
        taps, run = ((height, 1), width * depth) if is_dense else ((height, width), depth)
        fold = tiles.folded_taps(taps, run) if may_fold else (1, 1)
        across = Window(*(number * depth * groups for number in across))
        return cls(down, across, size, run, fold, groups, (taps[0] // fold[0], taps[1] // fold[1]))

    @property
    def depth(self) -> int:
        """The K of one step down and across."""
        return math.prod(self.fold) * self.run


@T.macro
def gather_patches(
    X: Any, geometry: Geometry, tile: tiles.Tile, group: Any, first_pixel: Any, r: Any, s: Any, step: Any
) -> Any:
    """The left operand of one step of the GEMM. Outside `X` is padding."""
    down, across, (rows, columns), run, fold, *_ = geometry
    patches, piece = T.alloc_shared((tile.rows, tile.depth), X.dtype), tile.depth // math.prod(fold)
    for i, dr, ds, j in T.Parallel(tile.rows, *fold, piece):
        pixel, channel = first_pixel + i, step * piece + j
        row = down.position(pixel // columns % rows, r * fold[0] + dr)
        start = across.position(pixel % columns, s * fold[1] + ds) + group * run
        element = X[pixel // (rows * columns), row, start + channel]
        patches[i, (dr * fold[1] + ds) * piece + j] = T.if_then_else(channel < run, element, 0)
    return patches


def program(
    x: Parameter,
    w: Parameter,
    bias: Parameter | None,
    y: Parameter,
    geometry: Geometry,
    activation: str | None,
    tile: tiles.Tile,
    split: Split | None,
) -> Any:
    """A GEMM whose rows are output pixels, and whose K is taps and channels."""

    @T.prim_func
    def conv2d(X: x.type, W: w.type, Bias: (bias or y).type, Y: y.type):
        pixels, _, filters = Y.shape

        def multiply(acc: Any, group: Any, first_pixel: Any, first_filter: Any, r: Any, s: Any, step: Any) -> None:
            patches = gather_patches(X, geometry, tile, group, first_pixel, r, s, step)
            weights = T.alloc_shared((tile.depth, tile.columns), x.dtype)
            T.copy(W[r, s, step * tile.depth, group * filters + first_filter], weights)
            T.gemm(patches, weights, acc)

        def store(acc: Any, group: Any, first_pixel: Any, first_filter: Any) -> None:
            activate(acc, Bias if bias else None, group * filters + first_filter, activation)
            height, width = acc.shape
            T.copy(acc, Y[first_pixel : first_pixel + height, group, first_filter : first_filter + width])

        steps = *geometry.taps, T.ceildiv(geometry.depth, tile.depth)
        launch_gemm((geometry.groups, pixels, filters), steps, tile, split, "float32", multiply, store)

    return conv2d


def narrow_program(
    x: Parameter,
    w: Parameter,
    bias: Parameter | None,
    y: Parameter,
    down: Window,
    across: Window,
    activation: str | None,
    tile: tiles.Tile,
) -> Any:
    @T.prim_func
    def narrow_conv2d(X: x.type, W: w.type, Bias: (bias or y).type, Y: y.type):
        def store(total: Any, *at: Any) -> None:
            Y[at] = ACTIVATIONS[activation](total + Bias[at[-1]] if bias else total)

        NarrowConvolution(down, across, tile).launch(X, W, Y.shape, store)

    return narrow_conv2d


def _pair(call: Call, name: str, value: Any, least: int) -> list[int]:
    pair = list(value) if isinstance(value, tuple | list) else [value] * 2
    if len(pair) != 2 or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and least <= int(n) < 1 << 31 for n in pair
    ):
        raise call.error(f"`{name}`: expected an integer of at least {least}, or a pair of them, got {value!r}")
    return list(map(int, pair))


def _plan(call: Call, stride: Any, padding: Any, dilation: Any, groups: Any, activation: str | None) -> Plan:
    x, w, bias = call.inputs("x w bias?")
    check_activation(call, activation)
    pairs = _pair(call, "stride", stride, 1), _pair(call, "padding", padding, 0), _pair(call, "dilation", dilation, 1)
    down, across = map(Window, *pairs)
    shapes = f"`x` is {show(x.shape)} and `w` is {show(w.shape)}"
    layouts = "`x` is (batch, height, width, channels), and `w` is (height, width, channels / groups, filters)."
    if len(x.shape) != 4 or len(w.shape) != 4 or not all(w.shape[:2]):
        raise call.error(shapes, layouts)
    (images, height, width, channels), (taps_down, taps_across, depth, filters) = x.shape, w.shape
    if not isinstance(groups, Integral) or int(groups) < 1 or filters % groups:
        raise call.error(f"`groups`: expected a positive integer that divides the {filters} filters, got {groups!r}")
    if depth * (groups := int(groups)) != channels:
        raise call.error(f"the channels differ: {shapes}, with groups={groups}", layouts)
    size = down.outputs(height, taps_down), across.outputs(width, taps_across)
    if min(size) < 1:
        raise call.error(f"the dilated filter is larger than the padded image: {shapes}")
    call.require(bias, (filters,), "one entry for each filter")
    (y,) = call.outputs(x.dtype, out=(images, *size, filters))

    if (taps_down, taps_across, groups) == (1, 1, 1) and pairs[:2] == ([1, 1], [0, 0]):
        return plan_gemm(call, x.as_rows(), w.as_rows(), bias, y.as_rows(), activation)
    bias = bias and bias.contiguous()
    declared_bias = bias and bias.declared()
    if is_narrow(groups, depth, filters // groups):
        x, w, y = (operand.contiguous_along(-1) for operand in (x, w, y))
        declared = x.declared(["images"]), w.declared(), declared_bias, y.declared(["images"])
        tile = call.tile(tiles.narrow_conv2d(call.on_gpu, filters), "rows columns")
        kernel = call.kernel(narrow_program, *declared, down, across, activation, tile)
        return call.plan(kernel, [x, w, bias, y])

    x = x.reshaped(images, height, width * channels).contiguous_along(-1)
    y = y.reshaped(images * math.prod(size), groups, filters // groups).contiguous_along(-1)
    geometry = Geometry.of(not call.on_gpu, down, across, size, w.shape[:3], groups)
    w = w.reshaped(*geometry.taps, geometry.depth, filters).contiguous_along(-1, -2)
    pixels, folded, fold = math.prod(size), math.prod(geometry.taps), geometry.fold

    def choose(count: int) -> tuple[tiles.Tile, Split | None]:
        tile = tiles.conv2d(call.gpu, count, pixels, filters // groups, folded, w.shape[2], x.element_bytes)
        tile = call.tile(tile, "rows columns depth" if fold == (1, 1) else "rows columns")  # Folded taps fill K.
        steps = folded * -(-w.shape[2] // tile.depth)
        return tile, split_k(call.gpu, tile, (groups, count * pixels, filters // groups), steps)

    declared = x.declared(["images"]), w.declared(), declared_bias, y.declared(["pixels"])
    kernel = call.kernel_of_family(program, (*declared, geometry, activation), choose, images)
    return call.plan(kernel, [x, w, bias, y])
