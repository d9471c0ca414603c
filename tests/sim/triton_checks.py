"""Launches the kernels of `fixtures/kernels.py` on random data, and compares the results with NumPy's."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw

FIXTURES = Path(__file__).with_name("fixtures")
DTYPES = {
    "fp64": np.float64,
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
    "i8": np.int8,
    "i32": np.int32,
}


def check(source, **sizes):
    """Returns the launch's statistics."""
    case = Case(source)
    getattr(case, case.info["kernel"])(**sizes)
    return case.statistics


def assert_close(actual, expected, roundings=1):
    """Within a few roundings to the result's type, at the scale of the largest element."""
    tolerance = roundings * max(float(ml_dtypes.finfo(actual.dtype).eps), 1e-6) * np.abs(expected).max()
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance)


class Case:
    def __init__(self, source):
        self.source = source
        self.info = json.loads(source.split("\n")[0][2:])
        self.random = np.random.default_rng(0)

    def dtype(self, position):
        return DTYPES[self.info["types"][position].removeprefix("*").removeprefix("tensordesc<").split("[")[0]]

    def normal(self, position, *shape):
        return self.random.standard_normal(shape).astype(self.dtype(position))

    def launch(self, grid, *args):
        scratch = np.zeros(np.prod(grid) * self.info["scratch"], np.uint8)
        args = [np.int32(arg) if isinstance(arg, int) else arg for arg in args]
        run = tw.sim.run_amdgcn if ".amdgcn_target" in self.source else tw.sim.run_ptx
        self.statistics = run(
            self.source,
            grid=grid,
            block=self.info["threads"],
            args=[*args, scratch, None],
            shared_bytes=self.info["shared"],
        )

    def descriptors(self, *arrays, **im2col):
        args = []
        for array, tile in zip(arrays, self.info["maps"], strict=True):
            options = {"swizzle": (0, 32, 64, 128)[tile["swizzle"]], **(im2col if tile.get("is_im2col") else {})}
            args += [tw.sim.tensor_map(array, tile["block_size"], **options), *array.shape]
            args += [np.int64(stride // array.itemsize) for stride in array.strides]
        return args

    def factors(self, m, n, k):
        """Small integers, so that every type's product is exact. Returns the grid too."""
        a, b = (self.random.integers(-4, 5, shape) for shape in ((m, k), (k, n)))
        expected = (a @ b).astype(np.float32).astype(self.dtype(2))
        a, b = (x.T if self.info.get(flag) else x for x, flag in ((a, "TA"), (b, "TB")))
        a, b = (np.ascontiguousarray(x, np.float32).astype(self.dtype(0)) for x in (a, b))
        return a, b, expected, (tw.cdiv(m, self.info["BM"]), tw.cdiv(n, self.info["BN"]))

    def matmul(self, m=80, n=48, k=272):
        a, b, expected, grid = self.factors(m, n, k)
        c = np.zeros_like(expected)
        self.launch(grid, a, b, c, m, n, k)
        np.testing.assert_array_equal(c, expected)

    def matmul_described(self, m=144, n=112, k=336):
        a, b, expected, grid = self.factors(m, n, k)
        c = np.zeros_like(expected)
        self.launch(grid, *self.descriptors(a, b, c), k)
        np.testing.assert_array_equal(c, expected)

    def sum_tiles(self, count=3):
        rows, columns = self.info["BM"], self.info["BK"]
        x = self.random.integers(-4, 5, (rows, count * columns)).astype(self.dtype(0))
        out = np.zeros((rows, columns), x.dtype)
        self.launch(1, *self.descriptors(x, out), count * columns)
        np.testing.assert_array_equal(out, x.reshape(rows, count, columns).sum(1))

    def matmul_split(self, m=80, n=48, k=272):
        a, b, expected, grid = self.factors(m, n, k)
        c = np.ones_like(expected)
        self.launch((*grid, 2), a, b, c, m, n, k)
        np.testing.assert_array_equal(c, expected + 1)

    def convolution(self, steps=(2, 1), pads=(1, 2), taps=(3, 2)):
        x, w = self.random.integers(-2, 3, (3, 9, 5, 40)), self.random.integers(-2, 3, (*taps, 40, 32))
        padded = np.pad(x, [(0, 0), *zip(pads, pads, strict=True), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps, (1, 2))[:, :: steps[0], :: steps[1]]
        expected = np.einsum("nhwcrs,rscf->nhwf", windows, w)
        x, w, out = (each.astype(np.float16) for each in (x, w.reshape(-1, 32), np.zeros((expected.size // 32, 32))))
        corners = np.negative(pads), np.subtract(pads, taps) + 1
        maps = self.descriptors(x, w, out, element_strides=(1, *steps, 1), im2col_corners=corners)
        self.launch(tw.cdiv(len(out), 64), *maps, *expected.shape[1:3], 40, *taps, *steps, *pads)
        np.testing.assert_array_equal(out.reshape(expected.shape), expected)

    def attention(self, heads=2, length=144):
        q, k, v = (self.normal(0, heads, length, self.info["D"]) for _ in range(3))
        out = np.zeros_like(q)
        self.launch((tw.cdiv(length, self.info["BM"]), heads), q, k, v, out, length, np.float32(0.2))
        q, k, v = (x.astype(np.float64) for x in (q, k, v))
        weights = np.tril(np.exp(0.2 * q @ k.swapaxes(1, 2)))
        expected = weights / weights.sum(2, keepdims=True) @ v
        assert_close(out.astype(np.float16) if out.dtype == np.float32 else out, expected, 2)  # TF32 has 10 bits too

    def softmax(self):
        x = self.normal(0, 3, width := self.info["BLOCK"] - 13)
        self.launch(3, x, y := np.zeros(x.shape, self.dtype(1)), width)
        powers = np.exp(x.astype(np.float64))
        assert_close(y, powers / powers.sum(1, keepdims=True))

    def layer_norm(self):
        x = self.normal(0, 2 * self.info["ROWS"], width := self.info["BLOCK"] - 16)
        self.launch(2, x, gain := self.normal(1, width), y := np.zeros(x.shape, self.dtype(2)), width)
        x = x.astype(np.float64)
        assert_close(y, (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain)

    def scans(self):
        x = self.random.integers(-1000, 1000, self.info["BLOCK"], np.int32)
        outputs = [np.zeros(size, np.int32) for size in (len(x), len(x), 1, 32)]
        self.launch(1, x, *outputs)
        expected = [np.cumsum(x), np.sort(x), x.argmax(), np.bincount(x & 31, minlength=32)]
        for actual, right in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, right)

    def atomics(self):
        shape = (3, self.info["BLOCK"])
        x, bins = self.random.integers(-4, 5, shape).astype(self.dtype(0)), self.random.integers(0, 50, shape, np.int32)
        sums, peaks, locked = np.zeros(50, x.dtype), np.full(50, -9, np.float32), np.zeros(shape[1], x.dtype)
        self.launch(3, x, bins, sums, peaks, np.zeros(1, np.int32), locked)
        x = x.astype(np.float64)
        np.testing.assert_array_equal(sums.astype(np.float64), np.bincount(bins.ravel(), x.ravel(), 50))
        np.testing.assert_array_equal(peaks, [x[bins == i].max(initial=-9) for i in range(50)])
        np.testing.assert_array_equal(locked.astype(np.float64), x.sum(0))
