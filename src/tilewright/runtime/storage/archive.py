"""The form of a saved kernel or a cache entry: a line `tilewright <kind> <version> <SHA-256>`, then gzipped JSON."""

from __future__ import annotations

import hashlib
import json
import re
import zlib

from tilewright.ir.encoding import Json

_HEADER = re.compile(rb"tilewright ([a-z]+) ([0-9]{1,9}) ([0-9a-f]{64})\n")
_GZIP = 16 + zlib.MAX_WBITS


class Unreadable(Exception):
    """The message says what is wrong with the bytes, to follow their name."""


def pack(kind: str, version: int, document: Json) -> bytes:
    body = zlib.compress(json.dumps(document, separators=(",", ":")).encode(), wbits=_GZIP)
    return f"tilewright {kind} {version} {hashlib.sha256(body).hexdigest()}\n".encode() + body


def unpack(kind: str, newest: int, data: bytes) -> Json:
    header = _HEADER.match(data)
    if not header and f"tilewright {kind} ".encode() in data[:64].replace(b"\0", b""):
        raise Unreadable("is damaged in its first line, as by an editor or a transfer that took it for text")
    if not header or header[1].decode() != kind:
        raise Unreadable(f"is not a Tilewright {kind} file")
    if int(header[2]) > newest:
        raise Unreadable(f"is in version {int(header[2])} of the format, and this release reads up to {newest}")
    body = data[header.end() :]
    if hashlib.sha256(body).hexdigest() != header[3].decode():
        raise Unreadable("is damaged or cut short: its checksum does not match")
    try:
        return json.loads(zlib.decompress(body, _GZIP))
    except (zlib.error, ValueError, RecursionError) as error:
        raise Unreadable(f"is damaged: {error}") from None
