"""Damages text, bytes and JSON documents at random. One seed always does the same damage."""

import copy
import random
import re

import tilewright as tw

_NUMBERS = ["0", "1", "-1", "3", "255", "65536", str(2**31), str(2**32), str(2**63), str(2**64), "9" * 400, "9" * 5000]
_WORDS = ["", "\n", "\0", "é", "²", "٣", "\udc80", "1e999", "0x", "nan", *'()[]{}<>,;:.|!-+*@"\\']
_VALUES = [None, True, False, 0, 1, -1, 2, 2**31, 2**64, 10**400, 0.5, float("nan"), "", "x", "\udc80", [], [[]], {}]


def damaged_text(text, seed):
    chance = random.Random(seed)
    pieces = text.splitlines(keepends=True) if chance.random() < 0.2 else re.findall(r"(?:%?\w+|\S)\s*", text)
    at, other = chance.randrange(len(pieces)), chance.randrange(len(pieces))
    match chance.randrange(12):
        case 0:
            del pieces[at : chance.choice([at + 1, at + 1, None])]
        case 1:
            pieces[at], pieces[other] = pieces[other], pieces[at]
        case 2:
            pieces[at] *= chance.choice([2, 2, 2, 1500])
        case 3:
            opening, closing = chance.choice(["()", "[]", "{}", "- "])
            depth = chance.choice([1, 1, 100, 1500])
            pieces[at] = opening * depth + pieces[at] + closing * depth
        case 4 | 5:
            pieces[at] = chance.choice(_WORDS) + chance.choice(["", pieces[at]])
        case 6 | 7 | 8 if numbers := list(re.finditer(r"\d+", text)):
            found = chance.choice(numbers)
            return text[: found.start()] + chance.choice(_NUMBERS) + text[found.end() :]
        case _:  # Something of the same sort gets further than anything else.
            alike = [piece for piece in pieces if piece[0].isalpha() == pieces[at][0].isalpha()]
            pieces[at] = chance.choice(alike)
    return "".join(pieces)


def damaged_bytes(data, seed):
    chance = random.Random(seed)
    text, at = data.decode(errors="surrogateescape"), chance.randrange(len(data))
    match chance.randrange(8):
        case 0:
            return data[:at]
        case 1 | 2:
            return data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
        case 3:
            return text.encode(chance.choice(["utf-16", "utf-16-be", "utf-32", "latin-1", "cp037"]), "replace")
    return damaged_text(text, seed).encode(errors="surrogateescape")


def damaged_document(document, seed):
    chance, document = random.Random(seed), copy.deepcopy(document)
    places = list(_places(document))
    holder, key = chance.choice(places)
    match chance.randrange(6):
        case 0:
            del holder[key]
        case 1:
            holder[key] = [holder[key]] * chance.choice([1, 2])
        case 2 | 3:
            holder[key] = chance.choice(_VALUES)
        case _:
            alike = [other[name] for other, name in places if type(other[name]) is type(holder[key])]
            holder[key] = copy.deepcopy(chance.choice(alike))
    return document


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def refusals(use, damage, original, seeds):
    """How many damaged copies `use` refuses with a `tw.Error`. Any other exception fails the test."""
    count = 0
    for seed in seeds:
        try:
            use(damage(original, seed))
        except tw.Error:
            count += 1
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    return count
