"""The cross-entropy of logits and class indices, and its gradient. Neither stores a softmax."""

import math
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._softmax import Softmax, launch_softmax, softmax_kernel
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import approximate_for
from tilewright.ops.operands import Operand, Parameter, Shape
from tilewright.ops.scalars import Scalar
from tilewright.ops.splits import Split

_REDUCTIONS = ("mean", "sum", "none")
_IGNORE_INDEX = Scalar("cross_entropy", "ignore_index", int, -(1 << 63), (1 << 63) - 1)
_SUMMED = 1024
"""How many rows' terms are added at a time."""


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
    target: str | None = None,
) -> Any:
    """`-log(softmax(logits)[label])` over the last axis, in float32: each row's, or their "sum" or "mean".

    A row labelled `ignore_index` gives 0 and does not count in the mean. Any other label that is no class gives NaN.
    """
    scalars = (_IGNORE_INDEX.checked(ignore_index),)
    return dispatch("cross_entropy", _plan, (logits, labels), (reduction,), out, target, scalars)


def cross_entropy_backward(
    dloss: Any,
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out: Any = None,
    target: str | None = None,
) -> Any:
    """The gradient of `logits`, given that of `cross_entropy`'s result. `dloss` may be None, for ones."""
    scalars = (_IGNORE_INDEX.checked(ignore_index),)
    tensors = logits, labels, dloss
    return dispatch("cross_entropy_backward", _plan_backward, tensors, (reduction,), out, target, scalars)


@T.macro
def _sum(count: Any, term: Any) -> Any:
    """That of `term(row)` over all the rows, by one block and in a fixed order."""
    terms, total = T.alloc_fragment(_SUMMED, "float64"), T.alloc_fragment(1, "float64")
    T.clear(terms)
    for step in T.serial(T.ceildiv(count, _SUMMED)):
        for i in T.Parallel(_SUMMED):
            terms[i] += T.if_then_else(step * _SUMMED + i < count, T.float64(term(step * _SUMMED + i)), 0)
    T.reduce_sum(terms, total, dim=0)
    return total[0]


def _counted(Labels: Any, ignore_index: Any) -> Any:
    return _sum(Labels.shape[0], lambda row: Labels[row] != ignore_index)


def _if_valid(value: Any, label: Any, classes: Any, ignore_index: Any) -> Any:
    return T.if_then_else(label == ignore_index, 0.0, T.if_then_else((label >= 0) & (label < classes), value, math.nan))


def program(
    logits: Parameter,
    labels: Parameter,
    loss: Parameter,
    reduction: str,
    tile: tiles.Tile,
    split: Split | None,
    fits: bool,
) -> Any:
    @T.prim_func
    def cross_entropy(Logits: logits.type, Labels: labels.type, Loss: loss.type, ignore_index: T.int64):
        count, classes = Logits.shape
        Losses = Loss if reduction == "none" else T.alloc_global((count,), "float32")
        T.annotate_unaligned(Labels, Losses)

        @T.macro
        def store_losses(rows: Softmax) -> None:
            if rows.start == 0:
                for i in T.Parallel(tile.rows):
                    row, label = rows.first + i, Labels[rows.first + i]
                    found = (rows.peak[i] - Logits[row, label]) + T.log(rows.total[i])
                    Losses[row] = _if_valid(found, label, classes, ignore_index)

        launch_softmax(Logits, tile, split, fits, store_losses)
        if reduction != "none":
            with T.Kernel(1):
                total = _sum(count, lambda row: Losses[row])
                Loss[0] = total / _counted(Labels, ignore_index) if reduction == "mean" else total

    return cross_entropy


def backward_program(
    logits: Parameter,
    labels: Parameter,
    dloss: Parameter | None,
    dlogits: Parameter,
    reduction: str,
    tile: tiles.Tile,
    split: Split | None,
    fits: bool,
) -> Any:
    """It measures each row again. A saved log-sum-exp would be too coarse for large logits."""

    @T.prim_func
    def cross_entropy_backward(
        Logits: logits.type,
        Labels: labels.type,
        DLoss: (dloss or labels).type,
        DLogits: dlogits.type,
        ignore_index: T.int64,
    ):
        approximate_for(logits.dtype)
        T.annotate_unaligned(Labels, DLoss)
        if reduction == "mean":
            Count = T.alloc_global((1,), "float32")
            with T.Kernel(1):
                Count[0] = _counted(Labels, ignore_index)

        @T.macro
        def store_gradients(rows: Softmax) -> None:
            label, weight = T.alloc_fragment(tile.rows, labels.dtype), T.alloc_fragment(tile.rows, "float32")
            for i in T.Parallel(tile.rows):
                given = DLoss[rows.first + i if reduction == "none" else 0] if dloss else 1.0
                label[i] = Labels[rows.first + i]
                share = given / Count[0] if reduction == "mean" else given
                weight[i] = _if_valid(share, label[i], Logits.shape[1], ignore_index)

            def gradient(i: Any, column: Any, probability: Any) -> Any:
                found = T.if_then_else(column == label[i], probability - 1, probability) * weight[i]
                return T.if_then_else(label[i] == ignore_index, 0.0, found)

            rows.store(DLogits, gradient)

        launch_softmax(Logits, tile, split, fits, store_gradients)

    return cross_entropy_backward


def _loss_shape(call: Call, logits: Operand, labels: Operand, reduction: object) -> Shape:
    """Also checks what the two operators share."""
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise call.error(f"`reduction` is one of {', '.join(map(repr, _REDUCTIONS))}, not {reduction!r}")
    if not logits.shape:
        raise call.error("`logits` is a scalar, and has no last axis")
    call.require(labels, logits.shape[:-1], "a class for each row of `logits`, whose last axis has the classes")
    call.require_dtype(labels, *_IGNORE_INDEX.dtypes)
    return labels.shape if reduction == "none" else ()


def _plan(call: Call, reduction: str) -> Plan:
    logits, labels = call.inputs("logits labels", any_dtype="labels")
    (loss,) = call.outputs("float32", out=_loss_shape(call, logits, labels, reduction))
    logits, labels, loss = logits.as_rows().contiguous_along(-1), labels.as_vector(), loss.as_vector()
    declared = (
        logits.declared_strided(["rows"]),
        labels.declared(["rows"]),
        loss.declared(["rows"] if reduction == "none" else []),
    )
    return call.plan(softmax_kernel(call, program, logits, *declared, reduction), [logits, labels, loss])


def _plan_backward(call: Call, reduction: str) -> Plan:
    logits, labels, dloss = call.inputs("logits labels dloss?", any_dtype="labels dloss")
    call.require(dloss, _loss_shape(call, logits, labels, reduction), "the shape of the loss")
    call.require_dtype(dloss, "float32")
    (dlogits,) = call.outputs(logits.dtype, out=logits.shape)
    logits, dlogits = (matrix.as_rows().contiguous_along(-1) for matrix in (logits, dlogits))
    labels, dloss = labels.as_vector(), dloss and dloss.as_vector()
    declared = (
        logits.declared_strided(["rows"]),
        labels.declared(["rows"]),
        dloss and dloss.declared(["rows"] if reduction == "none" else []),
        dlogits.declared_strided(["rows"]),
    )
    kernel = softmax_kernel(call, backward_program, logits, *declared, reduction)
    return call.plan(kernel, [logits, labels, dloss, dlogits])
