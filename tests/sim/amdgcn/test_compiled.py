"""LLVM's code for control flow, calls, the stack and atomics."""

import ml_dtypes
import numpy as np
import pytest
from sim.amdgcn.kernels import compiled

import tilewright as tw

OWN = "%own = getelementptr i32, global* %out, i32 %t"
BARRIER = """fence syncscope("workgroup") release |> call void @llvm.amdgcn.s.barrier()
    fence syncscope("workgroup") acquire"""


def run(source, *args, grid=1, block=128):
    return tw.sim.run_amdgcn(source, grid=grid, block=block, args=list(args))


def test_each_lane_leaves_a_loop_in_its_own_time():
    body = f"""%start = add i32 %t, 1 |> br label %head
    head: %n = phi i32 [%start, %entry], [%half, %even], [%more, %odd]
      %steps = phi i32 [0, %entry], [%next, %even], [%next, %odd]
      %next = add i32 %steps, 1 |> %done = icmp eq i32 %n, 1 |> br i1 %done, label %end, label %test
    test: %bit = trunc i32 %n to i1 |> br i1 %bit, label %odd, label %even
    even: %half = lshr i32 %n, 1 |> br label %head
    odd: %thrice = mul i32 %n, 3 |> %more = add i32 %thrice, 1 |> br label %head
    end: {OWN} |> store i32 %steps, global* %own"""

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    run(compiled("global* %out", body), out := np.zeros(150, np.int32), block=150)
    assert out.tolist() == [collatz(n) for n in range(1, 151)]


def test_a_recursive_call_with_a_table_and_a_pointer_to_the_stack():
    module = """@weights = addrspace(4) constant [3 x i32] [i32 1, i32 10, i32 100]
    define void @add(ptr %total, i32 %n) noinline {
      %place = getelementptr i32, ptr addrspace(4) @weights, i32 %n |> %weight = load i32, ptr addrspace(4) %place
      %last = icmp eq i32 %n, 0 |> br i1 %last, label %end, label %again
    again: %less = sub i32 %n, 1 |> call void @add(ptr %total, i32 %less) |> br label %end
    end: %old = load i32, ptr %total |> %new = add i32 %old, %weight |> store i32 %new, ptr %total |> ret void }"""
    body = f"""%slot = alloca i32, addrspace(5) |> %total = addrspacecast ptr addrspace(5) %slot to ptr
    store i32 %t, ptr %total |> %n = urem i32 %t, 3 |> call void @add(ptr %total, i32 %n)
    %sum = load i32, ptr %total |> {OWN} |> store i32 %sum, global* %own"""
    run(compiled("global* %out", body, module), out := np.zeros(128, np.int32))
    assert out.tolist() == [t + (1, 11, 111)[t % 3] for t in range(128)]


def test_spilled_registers_come_back():
    lines = [OWN]
    for i in range(150):
        lines += [
            f"%p{i} = getelementptr i32, global* %own, i32 {128 * i}",
            f"%x{i} = load volatile i32, global* %p{i}",
        ]
    lines += [f"store volatile i32 %x{149 - i}, global* %p{i}" for i in range(150)]
    source = compiled("global* %out", "\n".join(lines))
    out = np.arange(150 * 128, dtype=np.int32).reshape(150, 128)
    expected = out[::-1].copy()
    assert run(source, out).executed_by_opcode["scratch_load_dword"] > 0
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("index, data", [("%t", "%own"), ("%n", "%own"), ("%n", "%in")])
def test_registers_are_indexed(index, data):
    body = f"""%own = getelementptr <32 x i32>, global* %in, i32 %t |> %row = load <32 x i32>, global* {data}
    %i = and i32 {index}, 31 |> %changed = insertelement <32 x i32> %row, i32 7, i32 %n
    %x = extractelement <32 x i32> %changed, i32 %i |> %j = xor i32 %i, 1
    %y = extractelement <32 x i32> %changed, i32 %j
    %sum = add i32 %x, %y |> %place = getelementptr i32, global* %out, i32 %t |> store i32 %sum, global* %place"""
    rows, out, t = np.arange(4096, dtype=np.int32).reshape(128, 32), np.zeros(128, np.int32), np.arange(128)
    run(compiled("global* noalias %out, global* noalias %in, i32 %n", body), out, rows, np.int32(5))
    rows[:, 5], i, t = 7, t % 32 if index == "%t" else 5, t * (data == "%own")
    np.testing.assert_array_equal(out, rows[t, i] + rows[t, i ^ 1])


def test_ids_and_sizes_in_three_dimensions():
    values = [f"call i32 @llvm.amdgcn.{kind}.id.{axis}()" for kind in ("workitem", "workgroup") for axis in "xyz"]
    values += ["load i32, ptr addrspace(4) %hidden", "load i32, ptr addrspace(4) %size"]
    lines = ["%hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()"]
    lines += ["%packet = call ptr addrspace(4) @llvm.amdgcn.dispatch.ptr()"]
    lines += ["%size = getelementptr i32, ptr addrspace(4) %packet, i32 4"]
    for i, value in enumerate(values):
        lines += [f"%v{i} = {value}", f"%p{i} = getelementptr i32, global* %out, i32 {i}"]
        lines += [f"atomicrmw max global* %p{i}, i32 %v{i} monotonic"]
    run(compiled("global* %out", "\n".join(lines)), out := np.zeros(8, np.int32), grid=(4, 2, 3), block=(5, 7, 2))
    assert out.tolist() == [4, 6, 1, 3, 1, 2, 4, 14]


TYPES = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64, "half": np.float16}
TYPES |= {"bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}
REDUCTIONS = {"add": np.add, "sub": np.subtract, "max": np.maximum, "min": np.minimum, "xor": np.bitwise_xor}
ORDERS = ["monotonic", "acquire", "release", "acq_rel", "seq_cst"]


def check_atomic(type, operation, space, order, scope, target):
    """Three elements, so that the word around a narrow one sticks out of the array."""
    pointer, is_float = {"flat": "ptr", "global": "global*", "lds": "lds*"}[space], type[0] != "i"
    body = f"""%i = urem i32 %t, 3 |> %from = getelementptr {type}, global* %in, i32 %t
    %x = load {type}, global* %from
    %place = getelementptr {type}, {pointer} {"@bins" if space == "lds" else "%out"}, i32 %i
    %result = getelementptr {type}, {"ptr" if space == "flat" else "global*"} %out, i32 %i"""
    update = f"atomicrmw {'f' * is_float}{operation} {pointer} %place, {type} %x {scope} {order}"
    if space == "lds":
        update = f"""%first = load {type}, global* %result |> store {type} %first, lds* %place |> {BARRIER} |> {update}
        {BARRIER} |> %last = load {type}, lds* %place |> store {type} %last, global* %result"""
    module = f"@bins = addrspace(3) global [3 x {type}] poison, align 8"
    source = compiled(
        f"{'ptr' if space == 'flat' else 'global*'} %out, global* %in", f"{body} |> {update}", module, target
    )
    x = np.random.default_rng(0).integers(-2, 3, 72).astype(TYPES[type])
    run(source, out := np.ones(3, x.dtype), x, block=72)
    expected = np.ones(3, np.int64)
    REDUCTIONS[operation].at(expected, np.arange(72) % 3, x.astype(np.int64))
    assert out.astype(np.int64).tolist() == expected.tolist()


@pytest.mark.parametrize("space", ["global", "flat", "lds"])
@pytest.mark.parametrize("type", TYPES)
def test_atomics(type, space):
    turn = list(TYPES).index(type) + len(space)
    for i, operation in enumerate(["add", "max"], turn):
        scope = ['syncscope("agent")', 'syncscope("workgroup")', ""][i % 3]
        check_atomic(type, operation, space, ORDERS[i % 5], scope, ["gfx942", "gfx950"][i % 2])


def test_a_wave_waits_for_a_flag_in_the_lds():
    module = "@flag = addrspace(3) global i32 poison |> @data = addrspace(3) global i32 poison"
    body = f"""store i32 0, lds* @flag |> {BARRIER} |> %waits = icmp ult i32 %t, 64
    br i1 %waits, label %spin, label %give
    spin: %seen = load atomic i32, lds* @flag syncscope("workgroup") acquire, align 4
      %set = icmp ne i32 %seen, 0 |> br i1 %set, label %take, label %spin
    take: %x = load i32, lds* @data |> {OWN} |> store i32 %x, global* %own |> br label %end
    give: store i32 7, lds* @data |> store atomic i32 1, lds* @flag syncscope("workgroup") release, align 4
      br label %end
    end:"""
    run(compiled("global* %out", body, module), out := np.zeros(64, np.int32))
    assert out.tolist() == [7] * 64


def test_a_block_waits_for_a_later_one():
    body = """%block = call i32 @llvm.amdgcn.workgroup.id.x() |> %before = sub i32 2, %block |> br label %spin
    spin: %seen = load atomic i32, global* %turn syncscope("agent") acquire, align 4
      %mine = icmp eq i32 %seen, %before |> br i1 %mine, label %go, label %spin
    go: %next = add i32 %seen, 1 |> store atomic i32 %next, global* %turn syncscope("agent") release, align 4"""
    run(source := compiled("global* %turn", body), turn := np.zeros(1, np.int32), grid=3, block=64)
    assert turn[0] == 3
    with pytest.raises(tw.KernelError, match="deadlock"):
        run(source, np.zeros(1, np.int32), grid=2, block=64)


def test_a_trap_names_its_thread():
    body = "%bad = icmp eq i32 %t, 70 |> br i1 %bad, label %trap, label %end |> trap: call void @llvm.trap()"
    with pytest.raises(tw.KernelError, match=r"trapped\n.*s_trap 2\n.*thread 70"):
        run(compiled("", body + "|> unreachable |> end:"))


def test_preloaded_arguments():
    body = f"%wide = zext i8 %small to i32 |> %sum = add i32 %wide, %n |> {OWN} |> store i32 %sum, global* %own"
    source = compiled("global* inreg %out, i8 inreg %small, i32 inreg %n", body)
    assert "kernarg_preload_length 4" in source
    prologue = source[source.index("\ts_load") : source.index("\ts_branch")]
    for text in (source, source.replace(prologue, "")):
        run(text, out := np.zeros(128, np.int32), np.uint8(200), np.int32(1000))
        assert out.tolist() == [1200] * 128


def test_entry_chooses_among_kernels():
    other = "define amdgpu_kernel void @other(i32 %n, global* %out) { store i32 %n, global* %out |> ret void }"
    source, out = compiled("global* %out", "store i32 1, global* %out", other), np.zeros(2, np.int32)
    tw.sim.run_amdgcn(source, grid=1, block=1, args=[out], entry="kernel")
    tw.sim.run_amdgcn(source, grid=1, block=1, args=[np.int32(5), out[1:]], entry="other")
    assert out.tolist() == [1, 5]
    with pytest.raises(tw.ArgumentError, match="several kernels"):
        run(source, out)
