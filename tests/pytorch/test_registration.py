import pytest
import torch
from programs import add

import tilewright as tw
import tilewright.language as T
from tilewright.torch import custom_op

n = T.dynamic("n")


@T.prim_func
def halves(X: T.Tensor((2 * n,)), scale: T.float32, Even: T.Tensor((n,)), Odd: T.Tensor((n,))):
    with T.Kernel(1):
        for i in T.Parallel(n):
            Even[i], Odd[i] = X[2 * i] * scale, X[2 * i + 1] * scale


@tw.jit
def outer(A, B, block=8):
    rows, columns = T.const("rows, columns")
    A: T.Tensor((rows,), T.float32)
    B: T.Tensor((columns,), T.float32)
    C = T.empty((rows, columns), T.float32)
    with T.Kernel(T.ceildiv(rows, block)) as b:
        for i, j in T.Parallel(block, columns):
            C[b * block + i, j] = A[b * block + i] * B[j]
    return C


def test_a_kernel_with_two_outputs_a_scalar_and_a_backward():
    split = custom_op(
        "tests::halves",
        tw.compile(halves, [2, 3]),
        backward=lambda grads, _, x, scale: (torch.stack(grads, 1).flatten() * scale, None),
    )
    x = torch.arange(6.0, requires_grad=True)
    torch.library.opcheck(split, (x, 2.0))
    even, odd = torch.compile(lambda x: split(x, 2.0), fullgraph=True, dynamic=True, backend="aot_eager")(x)
    (even + 3 * odd).sum().backward()
    assert (even.tolist(), odd.tolist(), x.grad.tolist()) == ([0, 4, 8], [2, 6, 10], [2, 6] * 3)


def test_a_kernel_that_writes_an_argument():
    into = custom_op("tests::add_into", tw.compile(add(n)))
    a, c = torch.arange(10.0), torch.zeros(5)
    torch.library.opcheck(into, (a[::2], a[:5], c))
    assert into(a[::2], a[:5], c) is None and c.tolist() == [0, 3, 6, 9, 12]


def test_an_eager_function_and_a_missing_backward():
    operator, a, b = custom_op("tests::outer", outer), torch.arange(3.0), torch.arange(4.0)
    found = torch.compile(lambda a, b: operator(a, b) + 1, fullgraph=True, backend="aot_eager")(a, b)
    assert torch.equal(found, a[:, None] * b + 1)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        operator(a.requires_grad_(), b).sum().backward()


def test_a_kernel_that_takes_no_tensor_still_gives_one():
    @T.prim_func
    def filled(value: T.float32, Y: T.Tensor((3,))):
        with T.Kernel(1):
            T.fill(Y, value)

    operator = custom_op("tests::filled", tw.compile(filled, -1, target="interpret"))
    assert torch.equal(operator(2.0), torch.full((3,), 2.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: custom_op("plain", outer), "a namespace and a name"),
        (lambda: custom_op("tests::x", outer, backward=3), "`backward` is a function"),
        (lambda: custom_op("tests::x", halves), "expected a kernel"),
        (lambda: custom_op("tests::x", tw.compile(add(4)), backward=print), "writes no argument"),
    ],
)
def test_what_cannot_be_registered(call, message):
    with pytest.raises(tw.ArgumentError, match=message):
        call()
