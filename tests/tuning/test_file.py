import enum
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from damage import damaged_bytes, damaged_document, refusals

import tilewright as tw
import tilewright.language as T
from tilewright.tuning import file
from tilewright.tuning.file import Entry, spelled, tensor_type

SAMPLE = Path(__file__).parent / "samples" / "tuning-v1.json"
TEXT = SAMPLE.read_text(encoding="utf-8")
ENTRY = Entry("größe", "n=1", "cpu on a test", {"b": [1, 2], "a": None}, 1.5)


def test_the_sample_of_version_1_opens():
    add, matmul = file.read(SAMPLE).values()
    assert add.config == {"block": 1024, "schedule": {"store_cache": "cs"}}
    assert (add.milliseconds, add.reference_milliseconds, add.fingerprint) == (0.0021, 0.0034, "6f1c0a9d2b7e4c35")
    assert (matmul.kernel, matmul.config["rows"], matmul.fingerprint) == ("ops.matmul", 24, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n"), json.dumps(json.loads(TEXT))], ids=range(3))
def test_saving_again_gives_the_same_bytes(tmp_path, text, encoding):
    (path := tmp_path / "t.json").write_bytes(text.encode(encoding))
    assert file.read(path) == file.read(SAMPLE)
    file.add(path, *reversed(file.read(path).values()))
    assert path.read_bytes() == TEXT.encode()


def test_an_entry_is_replaced_and_the_others_stay(tmp_path):
    path = tmp_path / "new folder" / "t.json"
    assert file.read(path) == {}
    other, faster = replace(ENTRY, hardware="another \udc80"), replace(ENTRY, milliseconds=1)
    for entry in (ENTRY, other, faster):
        file.add(path, entry)
    assert list(file.read(path).values()) == [other, faster]
    assert "größe" in path.read_text(encoding="utf-8") and os.listdir(path.parent) == ["t.json"]


def test_links_and_permissions_are_kept(tmp_path):
    (real := tmp_path / "real.json").touch()
    real.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(real)
    file.add(link, ENTRY)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and ENTRY.key in file.read(real)


def test_writers_at_once_lose_nothing(tmp_path):
    """A lock belongs to an open file, so threads contend for it as processes do."""

    def write(number):
        file.add(tmp_path / "t.json", entry := replace(ENTRY, arguments=f"n={number}"))
        return entry.key in file.read(tmp_path / "t.json")

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write, range(40)))
    assert len(file.read(tmp_path / "t.json")) == 40


def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "t.json").write_text(TEXT)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(tw.ArgumentError, match=r"cannot write .* No space"):
        file.add(path, ENTRY)
    assert path.read_text() == TEXT and os.listdir(tmp_path) == ["t.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:200], "damaged: .* line 8"),
        ("<<<<<<< HEAD\n" + TEXT, "damaged: .* line 1"),
        ("\udcff", "damaged: 'utf-8'"),
        ("[" * 100_000, "damaged"),
        ('{"name": "my-package"}', "not a tuning file"),
        (TEXT.replace('"version": 1', '"version": 2, "more": 1'), "version 2, and this Tilewright reads up to 1"),
        (TEXT.replace('"version": 1', '"version": "1"'), 'its "version" is "1"'),
        (TEXT.replace('"entries"', '"items"'), 'a list of "entries"'),
        (TEXT.replace('"entries": [', '"entries": [3,'), "entry 1 is not an object"),
        (TEXT.replace('"kernel": "ops.matmul",', ""), 'entry 2 lacks "kernel"'),
        (TEXT.replace('"fingerprint"', '"fingerprnt"'), 'entry 1 has the unknown field "fingerprnt"'),
        (TEXT.replace("0.019", "NaN"), "NaN, which is not a time"),
        (TEXT.replace('"add"', "[]"), '"kernel" that is not a string'),
        (json.dumps(json.loads(TEXT) | {"entries": json.loads(TEXT)["entries"] * 2}), "entry 3 .* an earlier one"),
        (TEXT.replace("    },\n    {\n", ","), '"kernel" twice: "add" and "ops.matmul"'),
        (TEXT.replace("0.019", "9" * 400), "which is not a time"),
        (TEXT.replace("1024", "[" * 600 + "]" * 600), "nested more than 64 deep"),
    ],
    ids=range(17),
)
def test_a_damaged_file_is_named_and_left_alone(tmp_path, text, message):
    (path := tmp_path / "t.json").write_bytes(content := text.encode(errors="surrogateescape"))
    for use in (file.read, lambda path: file.add(path, ENTRY)):
        with pytest.raises(tw.ArgumentError, match=message) as raised:
            use(path)
        assert str(path) in str(raised.value) and path.read_bytes() == content


def test_random_damage_is_refused_or_loses_nothing(tmp_path, monkeypatch):
    def use(content):
        path.write_bytes(content)
        try:
            file.add(path, ENTRY)
        except tw.ArgumentError:
            assert path.read_bytes() == content
            raise
        assert not content.strip() or not Counter(fields(content)) - Counter(fields(path.read_bytes()))

    def fields(content):
        found = []
        json.loads(content, object_pairs_hook=lambda pairs: found.extend(repr(pair) for pair in pairs))
        return [field for field in found if not field.startswith("('entries'")]

    path = tmp_path / "t.json"
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert 100 < refusals(use, damaged_bytes, TEXT.encode(), range(200)) < 200
    assert 50 < refusals(lambda x: use(json.dumps(x).encode()), damaged_document, json.loads(TEXT), range(100)) < 100


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\r\n"])
def test_a_blank_file_has_no_entries(tmp_path, content):
    (path := tmp_path / "t.json").write_bytes(content)
    assert file.read(path) == {}


def test_only_a_regular_file_is_a_tuning_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (tmp_path, pipe, "a\0b"):
        with pytest.raises(tw.ArgumentError, match="cannot read"):
            file.read(path)
        with pytest.raises(tw.ArgumentError, match="cannot write"):
            file.add(path, ENTRY)
    assert pipe.is_fifo()


def test_values_are_spelled_alike_in_every_process():
    values = [
        np.int8(3),
        True,
        0.5,
        -np.inf,
        (1, None),
        {"b", "a"},
        T.float16,
        enum.Enum("E", "Row").Row,
        len,
        object(),
    ]
    assert (
        spelled(values) == '[3, true, 0.5, "-inf", [1, null], ["a", "b"], "float16", "Row", "len", "<object object>"]'
    )
    assert tensor_type("torch.float32", (64, 80), (1, 64)) == "float32[64, 80] strides [1, 64]"
