"""The lock that keeps two processes from using one folder or file."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedpriv.errors import InputError


@contextmanager
def held(path: Path, *, busy: str | None, missing: str) -> Iterator[None]:
    """Hold `path`. If another does, refuse with `busy`, or wait where that is None.

    The lock is `flock` on the path itself, as in every release. It leaves no file, and the system
    lets go when the process ends, however.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}. {missing}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            raise InputError(busy) from None
        yield
    finally:
        os.close(descriptor)
