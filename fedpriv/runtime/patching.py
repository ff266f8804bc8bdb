"""Changing what Flower and Ray offer no setting for, and putting it back afterwards."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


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
