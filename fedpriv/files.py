"""Reading text as people save it, and writing files that are whole or absent."""

import codecs
import csv
import io
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedpriv.errors import FedprivError, InputError

# Left free, the library takes French and Spanish for Central European text.
_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_TOML_REMEDIES = (
    (r"^(```|~~~)", "Remove the Markdown fence"),
    (r"[^\S \t]|[\u200b\ufeff]", "Retype the line: it holds a no-break or invisible space"),
    (r'"[^"]*\\', "Put a path with backslashes in single quotes"),
    (r"=\s*(True|False|TRUE|FALSE)", "Write true and false in lower case"),
    (r"", 'Text needs straight quotes, as in name = "linear", and numbers need a decimal point'),
)


def likely_encoding(raw: bytes) -> str:
    """Unicode or Windows-1252. The library names none for text with many control characters."""
    import chardet

    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
    return codecs.lookup(found["encoding"] or "cp1252").name


def decode_text(raw: bytes, encoding: str | None = None) -> str:
    """Every line ends in a newline, and a bad byte becomes U+FFFD."""
    text = raw.decode(encoding or likely_encoding(raw), errors="replace")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def checked_encoding(name: str) -> str:
    """For pydantic, which puts the key's name in front of the message."""
    try:
        "".encode(name)
        codec = codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError('must name an encoding, such as "utf-8" or "cp1251"') from None
    # In these, an escape in one person's cell changes how the rows below it are read.
    if re.match(r"iso2022|utf-7|hz|.*escape|idna|punycode", codec):
        raise ValueError("must be an encoding without escape sequences, such as UTF-8")
    return name


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedpriv"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = decode_text(read_bytes(path))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1].strip(" \t")
        remedy = next(words for pattern, words in _TOML_REMEDIES if re.search(pattern, line))
        shown = f" in {line[:60]!r}" if line else ""
        raise InputError(f"{path} is not valid TOML: {error}{shown}. {remedy}") from None


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """A stored JSON object whose `format` this release knows."""
    try:
        content = json.loads(read_bytes(path))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy") from None
    check_format(content.get("format") if isinstance(content, dict) else None, newest, path)
    return dict(content)


def check_format(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} has no format version, so fedpriv did not write it")
    if found > newest:
        raise InputError(f"{path} has format {found}, newer than {newest}. Upgrade fedpriv")


def write_atomically(
    path: Path, content: bytes | str | Iterator[str], *, secret: bool = False
) -> None:
    """Replace `path` durably. After a crash or a full disk it holds the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        with os.fdopen(os.open(draft, flags, 0o600 if secret else 0o666), "wb") as file:
            for part in content if isinstance(content, Iterator) else [content]:
                file.write(part.encode() if isinstance(part, str) else part)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def check_output(path: Path, keep: Iterable[Path]) -> None:
    """Refuse an --out that cannot be written, or that would replace one of the files in `keep`."""
    if not path.absolute().parent.is_dir():
        raise InputError(
            f"there is no folder {path.parent} to write in. Create it, or change --out"
        )
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file. Give --out a file's name")
    if path.exists() and any(other.exists() and path.samefile(other) for other in keep):
        raise InputError(f"writing {path} would destroy an input. Give --out another name")


def write_failure(path: Path, error: OSError) -> FedprivError:
    return FedprivError(
        f"cannot write {path}: {error.strerror}. What was saved before is whole; "
        "make room or fix the folder, then try again (a run continues with --resume)"
    )


def write_json(path: Path, content: object, *, secret: bool = False) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
    write_atomically(path, text + "\n", secret=secret)


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """CSV in which no text cell can run as a spreadsheet formula. Pass numbers as numbers."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        number = risky and re.fullmatch(r"[-+]\d+(\.\d+)?", str(cell))  # a label such as -1
        return f"'{cell}" if risky and not number else cell

    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(inert, header))
    writer.writerows(map(inert, row) for row in rows)
    return buffer.getvalue()
