"""Keeping imports cheap: names that are imported on first use, and a resting collector."""

import gc
import importlib
from collections.abc import Callable, Mapping

_USUAL_THRESHOLD, IMPORT_THRESHOLD = 700, 200_000


def rest_collector() -> None:
    """For processes of our own, where collections would take a good part of importing torch."""
    gc.set_threshold(IMPORT_THRESHOLD)


def wake_collector() -> None:
    """Call it when the imports are done: a few objects in a cycle can hold a round's arrays."""
    if gc.get_threshold()[0] == IMPORT_THRESHOLD:
        gc.freeze()
        gc.set_threshold(_USUAL_THRESHOLD)


def on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module `__getattr__`. Hide it from type checkers, or they accept every name."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
