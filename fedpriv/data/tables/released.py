"""The encoding that release 0.1.0 read a file in. Ledgers know clients by the ids that it gave."""

import codecs
from pathlib import Path

from fedpriv.files import read_bytes

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = (b"PAR1", b"PK\x03\x04", b"\x93NUMPY", b"\x1f\x8b")


def released_encoding(path: Path) -> str:
    """For a node to pin, if its policy states none. It is UTF-8 for whatever is not plain text."""
    raw = b"" if path.is_dir() else read_bytes(path)
    return "utf-8" if raw.startswith(_NOT_TEXT) else released_encoding_of(raw)


def released_encoding_of(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    head = raw[:256]
    if encoding == "utf-8" and head.count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        raw.decode(encoding)
    except UnicodeDecodeError:
        return "cp1252"
    return encoding
