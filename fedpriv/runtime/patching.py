"""Changing what Flower and Ray offer no setting for, and putting it back afterwards."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout


@contextmanager
def attributes(owner: object, **values: object) -> Iterator[None]:
    """Replace attributes of a module or class. One that a new version has dropped is an error."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)
        yield


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def output_to_errors() -> Iterator[None]:
    """Send whatever is written to standard output, by compiled code too, to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
