"""`kernel.save` and `tw.load`."""

import dataclasses
import gzip
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from damage import damaged_bytes, damaged_document, refusals
from helpers import assert_same, run_script, whole
from programs import add

import tilewright as tw
import tilewright.language as T
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.encoding import KINDS, stored_fields
from tilewright.ir.operators import Op
from tilewright.runtime.cache import files
from tilewright.runtime.cache.saved import SavedKernel
from tilewright.runtime.cpu.identity import this_cpu
from tilewright.targets.host import abi
from tilewright.targets.llvm.machine import Machine

SAMPLES = Path(__file__).with_name("samples")
MANUAL = (Path(__file__).parents[3] / "docs" / "saved-kernels.md").read_text()


def document(path):
    return json.loads(gzip.decompress(path.read_bytes().partition(b"\n")[2]))


def check_sample(kernel):
    a, b, total = whole((21, 32), "float16"), whole((32, 32), "float16", seed=1), np.zeros(1, "i")
    product = a.astype("f") @ b.astype("f")
    c = np.where(product > 0, product + 2, 0)
    sums, tops = kernel(a, b, 2.0, total)
    assert_same(sums, c.cumsum(1))
    assert_same(tops, c.max(1))
    assert total[0] == c.max(1).sum() and kernel.config == {"block": 16}
    with pytest.raises(tw.KernelError, match="the shift is negative") as caught:
        kernel(a, b, -1.0, total)
    assert (caught.value.location.file, caught.value.location.line) == ("make.py", 23)


@pytest.mark.parametrize("name", ["cpu", "interpret"])
def test_the_first_format_opens_on_any_processor(name):
    check_sample(tw.load(SAMPLES / "format1-avx2.twk", target=name))


def test_the_first_formats_pickle_opens_with_the_config_that_a_search_gave_it():
    kernel = pickle.loads((SAMPLES / "format1.pickle").read_bytes())
    fast_math = {tw.PassConfigKey.TL_ENABLE_FAST_MATH: True}
    assert kernel.config == {"schedule": tw.Schedule(num_stages=3), "pass_configs": fast_math}
    kernel.config = {"block": 16}
    check_sample(kernel)


@pytest.mark.parametrize("sample", ["format1-avx2.twk", "format1-sm_80.twk"])
def test_its_native_code_runs_for_as_long_as_the_abi_stands(sample, monkeypatch):
    if "avx2" in sample and "avx2" not in this_cpu().instruction_sets:
        pytest.skip("needs AVX2")
    if document(SAMPLES / sample)["abi"] == {"version": abi.ABI, "object_header": object.__basicsize__}:
        monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    check_sample(tw.load(SAMPLES / sample))


def test_the_shared_structures_are_those_of_the_abi():
    """If this fails, write the new layouts here. Unless they only add to the old ones, raise `abi.ABI` too."""
    structures = (abi.Pool, abi.Helper, abi.Variants, abi.Overlapping, abi.View, abi.KnownTypes)
    assert (abi.ABI, [" ".join(name for name, _ in structure._fields_) for structure in structures]) == (
        3,
        [
            "threads busy helpers arena openmp openmp_threads is_fixed main_thread",
            "state job alarm padding",
            "fast conservative overlapping",
            "aliasing entry number next",
            "data shape start end is_irregular is_torch strides",
            "ndarray tensor describe_tensor handle_offset storage_size storage_offset is_neg requires_grad "
            "is_grad_enabled is_observed increment_version bool int8 int16 int32 int64 uint8 "
            "uint16 uint32 uint64 float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz "
            "float8_e5m2fnuz float8_e8m0fnu",
        ],
    )


def test_every_name_in_the_manual_is_still_read_and_later_fields_have_defaults():
    listed = dict(re.findall(r"`(\w+)\(([\w, ]*)\)`", MANUAL.partition("### Kinds")[2]))
    assert len(listed) >= 36
    for name, fields in listed.items():
        kind, fields = KINDS[name], fields.replace(",", " ").split()
        stored = [field for field in stored_fields(kind) if field != "location" or "location" in fields]
        assert set(fields) <= set(stored), name
        for later in set(stored) - set(fields):
            assert kind.__dataclass_fields__[later].default is not dataclasses.MISSING, (name, later)
    operators, dtypes = (re.search(rf"The {what} are `([^`]+)`", MANUAL)[1].split() for what in ("operators", "dtypes"))
    assert set(operators) <= set(Op) and set(dtypes) <= set(BY_NAME)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "add.twk"
    tw.compile(add(T.dynamic("n"))).save(path)
    return path


def edited(path, tmp_path, change, version=1):
    contents = document(path)
    change(contents)
    (copy := tmp_path / "edited.twk").write_bytes(files.pack("kernel", version, contents))
    return copy


@pytest.mark.parametrize(("in_order", "progress"), [(False, "independent"), (True, "serial")])
def test_the_first_releases_in_order_is_a_mode_of_progress(saved, tmp_path, in_order, progress):
    def as_first_written(contents):
        (launch,) = (node for node in contents["program"]["nodes"] if node["kind"] == "launch")
        del launch["progress"]
        launch["in_order"] = in_order

    kernel, x = tw.load(edited(saved, tmp_path, as_first_written)), np.ones(5, np.float32)
    kernel(x, x, y := np.zeros(5, np.float32))
    assert kernel.prim_func.function.body[-1].progress == progress and y.tolist() == [2] * 5


def test_a_server_compiles_nothing(saved, tmp_path):
    script = f"""
        import numpy as np, tilewright as tw
        kernel, x, y = tw.load({str(saved)!r}), np.ones(1 << 20, "f"), np.empty(1 << 20, "f")
        kernel(x, x, y)
        kernel(y, x, y)
        print(y.min(), y.max())
    """
    settings = {"TILEWRIGHT_FORBID_COMPILE": "1", "TILEWRIGHT_CACHE_MB": "0"}
    assert run_script(tmp_path, script, env=os.environ | settings).split() == ["3.0", "3.0"]


@pytest.mark.parametrize("name", ["sim:sm_90a", "sim:gfx942"])
def test_a_gpu_kernel_has_a_variant_for_any_call(name, tmp_path, monkeypatch, caplog):
    tw.compile(add(T.dynamic("n")), target=name).save(path := tmp_path / "add.twk")
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    kernel = tw.load(path)
    for part in (slice(64), slice(61), slice(1, 65)):
        x, y = whole(80), np.zeros(80, "f")
        kernel(x[part], x[part], y[part])
        assert_same(y[part], 2 * x[part])
    kernel(x, x, x)
    assert_same(x, 2 * whole(80))
    assert "working in place" in caplog.text
    kernel.save(again := tmp_path / "again.twk")
    assert document(again)["code"][name].keys() == document(path)["code"][name].keys()


@pytest.mark.parametrize("name", ["cuda:sm_80", "hip:gfx942", "interpret"])
def test_any_target_can_be_saved_without_its_hardware(name, tmp_path, monkeypatch):
    kernel = tw.compile(add(64), target=name)
    kernel.save(path := tmp_path / "add.twk")
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    assert tw.load(path).get_kernel_source() == kernel.get_kernel_source()


def test_an_eager_kernel_keeps_its_outputs_and_its_tuning(tmp_path):
    @tw.jit(target="interpret")
    def negated(X: T.Tensor(4)):
        Y = T.empty(4, "float32")
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = -X[i]
        return Y

    kernel = negated.compile()
    kernel.config, kernel.latency = {"block": np.int64(4), "dtype": T.float32}, 0.5
    kernel.save(path := str(tmp_path / "negated.twk"))
    loaded = tw.load(path)
    assert_same(loaded(whole(4)), -whole(4))
    assert (loaded.config, loaded.latency) == ({"block": 4, "dtype": "float32"}, 0.5)


def test_code_for_another_abi_is_compiled_again(saved, tmp_path, caplog, monkeypatch):
    path = edited(saved, tmp_path, lambda contents: contents.update(abi={"version": 0}, code={"cpu": "unreadable"}))
    x, y = whole(5), np.zeros(5, "f")
    tw.load(path)(x, x, y)
    assert_same(y, 2 * x)
    assert "will be compiled again" in caplog.text
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILE", "1")
    with pytest.raises(tw.CompileError, match="needs compiling"):
        tw.load(path)(x, x, y)


def test_a_file_for_another_processor_is_refused_but_a_pickle_is_compiled_again(saved, tmp_path, monkeypatch):
    other = "cpu:avx2" if "neon" in this_cpu().instruction_sets else "cpu:neon"
    tw.compile(add(8), target=other).save(path := tmp_path / "other.twk")
    with pytest.raises(tw.DeviceError, match=r'add was saved for another CPU(?s:.*)target="cpu"'):
        tw.load(path)
    pickled, x = pickle.dumps(tw.load(saved)), whole(8)
    monkeypatch.setattr(Machine, "lacks", lambda *args: ["avx1024"])
    with pytest.raises(tw.DeviceError, match="cannot run code for avx1024"):
        tw.load(saved)
    pickle.loads(pickled)(x, x, x)
    assert_same(x, 2 * whole(8))


def test_what_a_processor_lacks():
    x86, arm = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
    zen, skylake = Machine(x86, "znver3", "+avx2,-avx512f,+sse4a,+clzero"), Machine(x86, "skx", "+avx2,+avx512f,-sse4a")
    assert (zen.lacks(skylake), skylake.lacks(zen)) == (["avx512f"], ["sse4a"])
    assert zen.lacks(Machine(x86, "skx", skylake.features + ",-avx512f")) == []
    older, newer = Machine(arm, "neoverse-n1", "+neon"), Machine(arm, "neoverse-v2", "+neon")
    assert (older.lacks(newer), older.lacks(Machine(arm, "generic", "+neon"))) == (["neoverse-v2"], [])
    assert zen.lacks(older) == [arm]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a Tilewright kernel file"),
        (lambda data: pickle.dumps([1]), "is not a Tilewright kernel file"),
        (lambda data: data[:-1], "damaged or cut short"),
        (lambda data: data[:200] + bytes([data[200] ^ 4]) + data[201:], "damaged or cut short"),
        (lambda data: data.replace(b"kernel 1 ", b"kernel 2 ", 1), "version 2 of the format"),
        (lambda data: data.replace(b"\n", b"\r\n"), "took it for text"),
        (lambda data: files.pack("kernel", 1, {}), "does not follow the format"),
    ],
)
def test_a_bad_file_is_explained(saved, tmp_path, damage, message):
    (path := tmp_path / "bad.twk").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(tw.ArgumentError, match=message):
        tw.load(path)


def test_damage_to_any_byte_is_refused(saved):
    data = saved.read_bytes()
    seeds = [seed for seed in range(30) if damaged_bytes(data, seed) != data]
    assert refusals(lambda data: SavedKernel.from_bytes(data, "it"), damaged_bytes, data, seeds) == len(seeds) > 20


def test_a_wrong_document_with_the_right_checksum_is_refused_or_runs(tmp_path):
    def use(contents):
        (path := tmp_path / "edited.twk").write_bytes(files.pack("kernel", 1, contents))
        tw.load(path, target="interpret")(whole((5, 32), "float16"), whole((32, 32), "float16"), 2.0, np.zeros(1, "i"))

    assert 30 < refusals(use, damaged_document, document(SAMPLES / "format1-avx2.twk") | {"code": {}}, range(60)) < 60


def test_a_gpu_kernel_that_takes_an_unknown_parameter_is_refused(tmp_path):
    tw.compile(add(8), target="sim:sm_80").save(path := tmp_path / "add.twk")
    contents = SavedKernel.read(path)
    kernels = contents.code["sim:sm_80"]["fast"].kernels
    for launch, kernel in kernels.items():
        kernels[launch] = dataclasses.replace(kernel, parameters=add(9).function.params)
    contents.write(path)
    with pytest.raises(tw.ArgumentError, match="takes `A`, which has no value"):
        tw.load(path)


def test_saving_over_a_file_keeps_its_permissions(saved, tmp_path):
    (path := tmp_path / "private.twk").touch(0o600)
    tw.load(saved).save(path)
    assert path.stat().st_mode & 0o777 == 0o600 and document(path)["program"] == document(saved)["program"]


@pytest.mark.parametrize("change", [{"kind": "teleport"}, {"colour": "red"}])
def test_a_program_from_a_later_release_is_never_half_understood(saved, tmp_path, change):
    path = edited(saved, tmp_path, lambda contents: contents["program"]["nodes"][-1].update(change))
    with pytest.raises(tw.ArgumentError, match=r"this release has no `(teleport|launch.colour)`"):
        tw.load(path)


def test_a_failed_save_loses_nothing(saved, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    kernel, path = tw.load(saved), tmp_path / "kept.twk"
    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    for bad, message in [
        (path, "No space"),
        (tmp_path, "not a regular"),
        (tmp_path / "a/b", "No such"),
        (3, "a file's"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            kernel.save(bad)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(tw.ArgumentError, match=r"cannot load .*No such file"):
        tw.load(tmp_path / "missing")
