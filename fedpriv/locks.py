"""The lock that keeps two processes from using one folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedpriv.errors import InputError


@contextmanager
def held(folder: Path, *, busy: str, missing: str) -> Iterator[None]:
    """Hold `folder`, or refuse with `busy`. The system lets go when the process ends, however.

    The lock is `flock` on the folder itself. It leaves no file, and every release takes the same.
    """
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot open {folder}: {error.strerror}. {missing}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(busy) from None
        yield
    finally:
        os.close(descriptor)
