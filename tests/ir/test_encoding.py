"""The IR as JSON."""

import copy
import json
import pickle

import numpy as np
from helpers import assert_same, whole
from programs import matmul

import tilewright as tw
import tilewright.language as T
from tilewright.ir import build, concurrency, expressions, statements
from tilewright.ir.encoding import KINDS, decode, encode


def test_every_node_of_a_traced_program_has_a_stored_name():
    abstract = {expressions.Expr, statements.Stmt, statements.Binding, statements.Transfer, statements.TileOp}
    abstract |= {
        statements.Declaration,
        statements.Update,
        statements.Group,
        concurrency.Synchronization,
        concurrency.MBarrierOp,
    }
    lowered = "DistributedLoop Pipeline PipelinePart Prefetch Producer Unordered Yield"
    defined = [thing for module in (expressions, statements, concurrency) for thing in vars(module).values()]
    nodes = {kind for kind in defined if isinstance(kind, type) and issubclass(kind, tuple(abstract))}
    assert sorted(kind.__name__ for kind in nodes - abstract - set(KINDS.values())) == lowered.split()


def test_a_program_is_encoded_alike_whatever_was_traced_before():
    first, _, second = (encode(matmul(m, 64, 32).function)[0] for m in (96, 32, 96))
    assert first == second
    assert encode(decode(json.loads(json.dumps(first)))[0])[0] == first


def test_a_copied_or_pickled_expression_is_interned():
    size = expressions.Var("n")
    doubled = build.mul(size, 2)
    assert copy.copy(doubled) is doubled and copy.deepcopy(build.ONE) is build.ONE
    other_size, other = pickle.loads(pickle.dumps((size, doubled)))
    assert other is build.mul(other_size, 2)


def test_constants_keep_their_bits():
    values = [-0.0, 0.0, 0.1, 5e-324, float("inf"), float("-inf"), float("nan")]

    @T.prim_func
    def constants(A: T.Tensor(len(values), "float64"), B: T.Tensor(1, "uint64")):
        with T.Kernel(1):
            for position, value in enumerate(values):
                A[position] = T.float64(value)
            B[0] = T.uint64(2**64 - 1)

    a, b = tw.compile(pickle.loads(pickle.dumps(constants)), [0, 1], target="interpret")()
    assert a.tobytes() == np.array(values).tobytes() and b[0] == 2**64 - 1


def test_kernels_and_programs_survive_pickling(target):
    func, a = matmul(T.dynamic("m"), 32, 32), whole((40, 32))
    kernel = tw.compile(func, -1, target=target, schedule=tw.Schedule(num_stages=2))
    kernel.config = {"block": 32}
    copy = pickle.loads(pickle.dumps(kernel))
    assert_same(copy(a, a[:32]), a @ a[:32])
    assert copy.config == {"block": 32} and copy.prim_func.script() == func.script()
    assert copy.get_kernel_source() == kernel.get_kernel_source()
    assert copy.explain().to_dict() == kernel.explain().to_dict()
