"""A 2-D convolution of NHWC images as a matrix product, whose left operand T.im2col gathers one tile at a time."""

import numpy as np

import tilewright as tw
import tilewright.language as T


def convolution(N, H, W, C, filters, size, stride, dilation, pad, block_M=64, block_N=64, block_K=32):
    out_H, out_W = ((extent + 2 * pad - dilation * (size - 1) - 1) // stride + 1 for extent in (H, W))
    pixels, taps = N * out_H * out_W, size * size * C

    @T.prim_func
    def kernel(
        Images: T.Tensor((N, H, W, C), T.float16),
        Weights: T.Tensor((size, size, C, filters), T.float16),
        Out: T.Tensor((N, out_H, out_W, filters), T.float16),
    ):
        with T.Kernel(T.ceildiv(filters, block_N), T.ceildiv(pixels, block_M), threads=128) as (bx, by):
            patches = T.alloc_shared((block_M, block_K), T.float16)
            weights = T.alloc_shared((block_K, block_N), T.float16)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            weight_matrix = T.reshape(Weights, (taps, filters))
            out_matrix = T.reshape(Out, (pixels, filters))

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(taps, block_K), num_stages=3):
                T.im2col(Images, patches, by, k, size, stride, dilation, pad)
                T.copy(weight_matrix[k * block_K, bx * block_N], weights)
                T.gemm(patches, weights, acc)
            T.copy(acc, out_matrix[by * block_M, bx * block_N])

    return kernel


def reference(images, weights, stride, dilation, pad):
    padded = np.pad(images.astype(np.float64), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    span = dilation * (len(weights) - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (span, span), axis=(1, 2))
    return np.einsum("nhwcyx,yxcf->nhwf", windows[:, ::stride, ::stride, :, ::dilation, ::dilation], weights)


def main():
    N, H, W, C, filters, size = 2, 17, 14, 24, 80, 3
    rng = np.random.default_rng(0)
    images = rng.standard_normal((N, H, W, C)).astype(np.float16)
    weights = rng.standard_normal((size, size, C, filters)).astype(np.float16)

    for stride, dilation, pad in [(1, 1, 1), (2, 2, 2)]:
        kernel = tw.compile(convolution(N, H, W, C, filters, size, stride, dilation, pad), out_idx=-1)
        expected = reference(images, weights, stride, dilation, pad)
        np.testing.assert_allclose(kernel(images, weights), expected, rtol=2**-11, atol=1e-4)
    print(f"Plain and strided, dilated {size}×{size} convolutions match NumPy's.")


if __name__ == "__main__":
    main()
