"""The k largest values of each row and their columns, found by taking the maximum k times. Ties go to the left."""

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit
def top_k(Logits, k, block_M=32):
    """The logits must be finite."""
    M, N = T.const("M, N")
    Logits: T.Tensor((M, N), T.float32)
    Values = T.empty((M, k), T.float32)
    Columns = T.empty((M, k), T.int32)

    width = T.ceildiv(N, 32) * 32
    with T.Kernel(T.ceildiv(M, block_M), threads=128) as bx:
        logits = T.alloc_fragment((block_M, width), T.float32)
        candidates = T.alloc_fragment((block_M, width), T.int32)
        best = T.alloc_fragment(block_M, T.float32)
        column = T.alloc_fragment(block_M, T.int32)

        # Padding with the usual zero would beat negative logits.
        T.annotate_safe_value({Logits: -T.infinity(T.float32)})
        T.copy(Logits[bx * block_M, 0], logits)
        for rank in T.serial(k):
            T.reduce_max(logits, best, dim=1)
            for i, j in T.Parallel(block_M, width):
                candidates[i, j] = j if logits[i, j] == best[i] else width
            T.reduce_min(candidates, column, dim=1)

            for i, j in T.Parallel(block_M, width):
                if j == column[i]:
                    logits[i, j] = -T.infinity(T.float32)
            for i in T.Parallel(block_M):
                Values[bx * block_M + i, rank] = best[i]
                Columns[bx * block_M + i, rank] = column[i]

    return Values, Columns


def main():
    M, N, k = 150, 100, 6
    # Rounding makes ties, and the shift makes most of the winners negative.
    logits = np.random.default_rng(0).normal(-2, 1, (M, N)).round(1).astype(np.float32)
    values, columns = top_k(logits, k)

    expected = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(columns, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(logits, expected, axis=1))
    print(f"The top {k} of {N} in each of {M} rows match NumPy's.")


if __name__ == "__main__":
    main()
