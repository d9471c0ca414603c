import re

import pytest

import tilewright as tw
from tilewright.cli.conv_shapes import COLUMNS, read_conv_shapes

HEADER = ",".join(COLUMNS)
SHAPES = [(9, 8, 1024, 4, 3, 2, 2, 1, 1, 0, 1, 2, 2), (7, 7, 16, 32, 3, 3, 1, 1, 1, 1, 1, 1, 1)]
FIRST, SECOND = (",".join(map(str, shape)) for shape in SHAPES)
CLEAN = f"{HEADER}\n{FIRST}\n{SECOND}\n"
FORMS = {
    "clean": CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.title().replace("_", " "),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "quoted": re.sub(r"\w+", r'"\g<0>"', CLEAN).replace(",", ", "),
    "title": f"Layers by width; groups\n\n{CLEAN}",
    "trailing commas": f"{HEADER}\n{FIRST},\n{SECOND},,",
    "floats": re.sub(r"\d+", r"\g<0>.0", CLEAN),
    "other columns": f'name,{HEADER},note\n"a, b",{FIRST},\nc,{SECOND},größer',
    "another order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.split()),
}


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
    return read_conv_shapes(str(path))


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text) == SHAPES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1024", "1,024"), "row 2 has 14 cells, and the header has 13(.|\n)*1024, not 1,024"),
        (f"{HEADER},note\n{FIRST.replace('1024', '1,152')},", "row 2 has 15 cells, and the header has 14"),
        (f"{HEADER},\n{FIRST.replace('1024', '1,152')}", "row 2 has 14 cells, and the header has 13"),
        (f"{HEADER}\n\n{FIRST}\n7,7", "row 4 has 2 cells"),
        (CLEAN.replace("1024", '"1,024"'), "row 2, column `in_channels`: .* got '1,024'"),
        (CLEAN.replace("1024", "1.000"), "row 2, column `in_channels`: .* got '1.000'"),
        (CLEAN.replace("1024", "1.02E+03"), "row 2, column `in_channels`"),
        ("Layers\n" + CLEAN.replace(",32,", ",,"), "row 4, column `out_channels`: .* got ''"),
        (CLEAN.replace(",0,", ",-1,"), "row 2, column `pad_w`: expected a whole number of at least 0"),
        (CLEAN.replace("width", "w"), "the header in row 1 has no column `width`"),
        (f"{HEADER},Width\n{FIRST},3", "the header in row 1 has more than one column `width`"),
        (FIRST, "no row names the columns"),
        ("", "no row names the columns"),
        pytest.param(CLEAN + "9" * 200_000, "row 4: field larger", id="long cell"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(tw.ArgumentError, match=rf"shapes\.csv: {message}"):
        read(tmp_path, text)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(tw.ArgumentError, match="it is not UTF-8 text"):
        read(tmp_path, CLEAN, "utf-16")
    with pytest.raises(tw.ArgumentError, match="No such file"):
        read_conv_shapes(str(tmp_path / "absent.csv"))
