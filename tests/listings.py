"""TileLang's public names and their parameters, as tools/list_tilelang.py lists them."""

import re
from pathlib import Path

# These are called for their members only, and the listing has the parameters of Python's `Enum`.
ENUMS = ("GemmWarpPolicy", "PassConfigKey", "TensorSupplyType", "WSSyncKind", "cudaDeviceAttrNames")


def listed(listing):
    """Each name, with its parameters where it has any."""
    for line in (Path(__file__).parent / "compat" / "released" / f"{listing}.txt").read_text().splitlines():
        name, parameters = re.match(r"([\w.:]+)(?:\((.*)\))?", line).groups()
        yield name, None if parameters in (None, "...") or name.endswith(ENUMS) else parameters


def calls(parameters):
    """The widest call by position, the widest by keyword, and the shortest."""
    words = [word for word in parameters.split(", ") if word and not word.startswith("**")]
    keywords_from = next((at for at, word in enumerate(words) if word.startswith("*")), len(words))
    by_position = words.index("/") if "/" in words else 0
    names = [word.rstrip("=") for word in words[by_position:] if word[0] not in "*/"]
    positional = [word for word in words[:keywords_from] if word != "/"]
    required = {word: None for word in words[keywords_from:] if word.isidentifier()}
    yield [None] * len(positional), required
    yield [None] * by_position, dict.fromkeys(names)
    yield [None] * sum(word.isidentifier() for word in positional), required
