"""The iterations that mask nothing get a loop of their own, and the longest blocks start first."""

import numpy as np
import pytest
from gpus import executed, remarks, simulate
from helpers import assert_same, slow, whole

import tilewright as tw
import tilewright.language as T

MASKS = {
    "causal": lambda query, key, length: key <= query,
    "window": lambda query, key, length: (key <= query) & (query - key < 130),
    "ragged": lambda query, key, length: key < length,
    "late": lambda query, key, length: query - 2 * key < length,
}


def masked_sums(mask):
    @T.prim_func
    def kernel(
        Q: T.Tensor((64, 16), "float16"),
        K: T.Tensor((256, 16), "float16"),
        first: T.int32,
        length: T.int32,
        Out: T.Tensor((64, 16)),
    ):
        with T.Kernel(1):
            q, k = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 16), "float16")
            scores, out = T.alloc_fragment((64, 16), "float32"), T.alloc_fragment((64, 16), "float32")
            T.copy(Q, q)
            T.clear(out)
            for n in T.Pipelined(16, num_stages=2):
                T.copy(K[n * 16, 0], k)
                for i, j in T.Parallel(64, 16):
                    scores[i, j] = T.if_then_else(mask(first + i, n * 16 + j, length), 0, -1000)
                T.gemm(q, k, scores, transpose_B=True)
                for i, j in T.Parallel(64, 16):
                    out[i, j] = scores[i, j] - out[i, j]
            T.copy(out, Out)

    return kernel


@pytest.mark.parametrize("name", ["window", slow("causal"), slow("ragged"), slow("late")])
def test_a_mask_is_right_at_every_edge(gpu, name):
    q, k = whole((64, 16), "float16"), whole((256, 16), "float16", 1)
    kernel, counts = tw.compile(masked_sums(MASKS[name]), -1, target=gpu), []
    for first, length in ((-70, -500), (15, 16), (158, 47), (175, 300)):
        visible = MASKS[name](first + np.arange(64)[:, None], np.arange(256), length)
        scores = np.where(visible, 0, -1000) + q.astype("f") @ k.astype("f").T
        found, statistics = simulate(kernel, q, k, first, length)
        assert_same(found, (scores.reshape(64, 16, 16) * (-1) ** np.arange(1, 17)[:, None]).sum(1).astype("f"))
        counts.append(executed(statistics, "setp|v_cmp"))
    assert remarks(kernel, "split") and counts[-1] < counts[0]


@pytest.mark.parametrize("grows", [True, slow(False)])
def test_the_longest_blocks_start_first(grows):
    @T.prim_func
    def kernel(A: T.Tensor((16, 16), "float16"), Count: T.Tensor(1, "int32"), Out: T.Tensor((2, 3, 2), "int32")):
        with T.Kernel(3, 2, threads=32) as (bx, head):
            a, acc = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            for _ in T.Parallel(1):
                Out[head, bx, 0] = T.atomic_add(Count[0], 1, return_prev=True)
            T.copy(A, a)
            T.clear(acc)
            for _ in T.serial(T.min(bx + 1, 5) if grows else 3 - bx):
                T.gemm(a, a, acc)
            for i, j in T.Parallel(16, 16):
                Out[head, bx, 1] = acc[i, j]

    out = tw.compile(kernel, -1, target="sim:sm_80")(np.ones((16, 16), np.float16), np.zeros(1, np.int32))
    in_order = out.reshape(6, 2)[np.argsort(out[..., 0].ravel())]
    assert in_order[:, 1].tolist() == [48, 48, 32, 32, 16, 16]


def test_a_mask_in_a_loop_whose_length_is_the_counter():
    @T.prim_func
    def kernel(A: T.Tensor((16, 16), "float16"), length: T.int32, Out: T.Tensor((16, 16))):
        with T.Kernel(1, threads=32):
            a, acc = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.clear(acc)
            for n in T.Pipelined(6, num_stages=2):
                T.copy(A, a)
                T.gemm(a, a, acc)
                for m in T.serial(n):
                    for i, j in T.Parallel(16, 16):
                        acc[i, j] += T.if_then_else(2 * n + m < length, 1, 100)
            T.copy(acc, Out)

    a, compiled = whole((16, 16), "float16"), tw.compile(kernel, -1, target="sim:sm_80")
    added = sum(1 if 2 * n + m < 9 else 100 for n in range(6) for m in range(n))
    assert_same(compiled(a, 9), 6 * a.astype("f") @ a.astype("f") + added)
    assert remarks(compiled, "split")
