"""What a traced program says of itself."""

import pickle

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

N = T.dynamic("n")


@T.prim_func
def scale(X: T.Tensor((N, 4), "float16"), factor: T.int32, Y: T.Tensor((N, 4), "float16")):
    with T.Kernel(N) as row:
        for i in T.Parallel(4):
            Y[row, i] = X[row, i] * factor


def test_parameters_lead_to_their_buffers():
    x, factor, y = scale.params
    assert [(p.name, p.dtype) for p in (x, factor)] == [("X_handle", "handle"), ("factor", "int32")]
    assert list(scale.buffer_map) == [x, y] and scale.orig_func.__name__ == "scale"
    buffer = scale.buffer_map[y]
    assert (buffer.name, buffer.dtype, list(map(str, buffer.shape))) == ("Y", "float16", ["n", "4"])


def test_attributes_make_a_new_program_and_one_renames_it(target):
    renamed = scale.with_attr("global_symbol", "stretch").with_attrs({"a": 1, "b": 2}).without_attr("a")
    assert renamed.attrs == {"global_symbol": "stretch", "b": 2} and scale.attrs.global_symbol == "scale"
    assert "stretch" in renamed.script(show_meta=True) and pickle.loads(pickle.dumps(renamed)).is_same(renamed)
    x = np.arange(8, dtype=np.float16).reshape(2, 4)
    assert (tw.compile(renamed, -1, target=target)(x, 3) == x * 3).all()
    with pytest.raises(tw.CompileError, match="must be an identifier"):
        scale.with_attr("global_symbol", "no name")
    with pytest.raises(tw.CompileError, match=r"`PrimFunc\.body` is not supported"):
        _ = scale.body
