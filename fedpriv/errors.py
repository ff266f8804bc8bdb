"""Errors and notices that users see. Each names its cause and its remedy in one line."""

import difflib
import logging
from collections.abc import Iterable


class FedprivError(Exception):
    """The work failed. The command line exits with status 1."""

    exit_status = 1


class InputError(FedprivError, ValueError):
    """A config, an argument or a file is wrong. The command line exits with status 2."""

    exit_status = 2


class PayloadError(FedprivError, ValueError):
    """A payload is cut short, too long, or holds a value that no honest client sends."""


class Refusal(FedprivError):
    """A node will not answer a request. The text never depends on its data."""


class Diverged(FedprivError):
    """Training produced weights or updates that are no longer finite."""


def notice(text: str) -> None:
    """Tell the operator something, on standard error unless the `fedpriv` logger is set up."""
    logging.getLogger("fedpriv").warning("%s", text)


def nearest(name: str, choices: Iterable[str]) -> str:
    """The valid name closest to a mistyped one."""
    return max(
        choices, key=lambda c: difflib.SequenceMatcher(None, name.lower(), c.lower()).ratio()
    )


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among a short list of choices."""
    valid = list(choices)
    return InputError(
        f"unknown {kind} {name!r}: did you mean {nearest(name, valid)!r}? "
        f"The choices are {', '.join(valid)}"
    )


def describe(error: BaseException) -> str:
    """Somebody else's exception, as part of a one-line message."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
