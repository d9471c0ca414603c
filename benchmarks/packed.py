"""`ops.matmul` with packed weights, against ONNX Runtime, PyTorch, a plain read of memory and dense weights.

pip install ".[llm]"
python benchmarks/packed.py
"""

import pickle
from functools import partial

from timing import in_rounds  # isort: skip

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from tilewright import ops

SHAPES = (4096, 4096), (2048, 8192), (576, 3072)
STREAMED_BYTES = 256 << 20  # Several times any last-level cache here.
GROUP = 32


def race(name, peer_name, ours, theirs):
    our_time, their_time = in_rounds([ours, theirs], slice_seconds=0.05)
    print(f"| {name} | {our_time * 1e6:,.0f} | {peer_name} | {their_time / our_time:.2f} |", flush=True)


def check(found, x, weight, tolerance):
    exact = x.double() @ weight.unpack().double()
    assert (torch.as_tensor(found) - exact).abs().max() <= tolerance * exact.abs().max()


def mat_mul_n_bits(codes, scales):
    (k, n), columns = codes.shape, codes.T.numpy()
    blocks = (columns[:, 0::2] | columns[:, 1::2] << 4).reshape(n, k // GROUP, GROUP // 2)
    sizes = {"K": k, "N": n, "bits": 4, "block_size": GROUP, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size]) for name, size in (("x", k), ("y", n)))
    constants = numpy_helper.from_array(blocks, "w"), numpy_helper.from_array(scales.T.numpy().ravel(), "s")
    versions = helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)
    model = helper.make_model(
        helper.make_graph([node], "one", [x], [y], constants), opset_imports=versions, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def int4(k, n):
    x, codes, scales = torch.randn(1, k), torch.randint(16, (k, n), dtype=torch.uint8), torch.rand(k // GROUP, n).half()
    weight, row = ops.pack_quantized(codes, scales, 8, bits=4, compute="int8"), x.numpy()
    ours, theirs = (
        partial(ops.matmul, row, weight),
        partial(mat_mul_n_bits(codes, scales.float()).run, None, {"x": row}),
    )
    for found in (ours(), theirs()[0]):
        check(found, x, weight, 0.02)
    race(f'1×{k}×{n}, 4 bits, `compute="int8"`', "MatMulNBits, accuracy level 4", ours, theirs)


def int8(k, n):
    x, codes, scales = torch.randn(1, k).bfloat16(), torch.randint(-127, 128, (n, k)).char(), torch.rand(n).bfloat16()
    theirs = partial(torch._weight_int8pack_mm, x, codes, scales)
    for compute, label in ((None, ""), ("int8", ', `compute="int8"`')):
        weight = ops.pack_quantized(codes.T, scales[None], bits=8, group_size=None, compute=compute)
        for found in ((ours := partial(ops.matmul, x, weight))(), theirs()):
            check(found, x, weight, 0.02)
        race(f"1×{k}×{n}, 8 bits{label}", "`_weight_int8pack_mm`", ours, theirs)


def streamed(k, n):
    x, weight = torch.randn(1, k), ops.pack(torch.randn(k, n).bfloat16())
    check(ops.matmul(x, weight), x, weight, 1e-5)
    weights = [pickle.loads(pickle.dumps(weight)) for _ in range(STREAMED_BYTES // weight.nbytes)]
    plain, row = torch.from_numpy(np.ones(len(weights) * weight.nbytes // 4, np.float32)), x.numpy()
    race(
        f"1×{k}×{n}, bfloat16, {len(weights)} weights in turn",
        "`sum` of as many bytes",
        lambda: [ops.matmul(row, w) for w in weights],
        plain.sum,
    )


def many_rows(k, n):
    x, dense = torch.randn(256, k), torch.randn(k, n)
    for bits, compute, label in ((8, None, ""), (4, None, ""), (4, "int8", ', `compute="int8"`')):
        check((ours := partial(ops.matmul, x, weight := ops.pack(dense, bits, compute=compute)))(), x, weight, 0.02)
        race(f"256×{k}×{n}, {bits} bits{label}", "Dense float32", ours, partial(ops.matmul, x, dense))


def main():
    torch.manual_seed(0)
    print("| Product | Time, µs | Peer | Speed over the peer's |\n|---|---|---|---|")
    for case in (int4, int8, streamed, many_rows):
        for shape in SHAPES:
            case(*shape)


if __name__ == "__main__":
    main()
