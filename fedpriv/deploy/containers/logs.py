"""The containers' logs. Every line has its time, and a node's log holds nothing of its data.

Operators ship logs elsewhere. So what a node finds in its owner's rows goes to a file beside the
ledger, which `fedpriv deploy up` shows to the owner.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedpriv.errors import notice

_MOST_PRIVATE_BYTES = 2**20
_log = logging.getLogger("fedpriv.deploy.log")


class _Timed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        ours = record.name.startswith("fedpriv")
        kind = {"WARNING": "note: ", "ERROR": "error: "}.get(record.levelname, "") if ours else ""
        lines = (kind + super().format(record)).splitlines()
        return "\n".join(f"{moment} {line}" for line in lines)


def start() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Timed())
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)
    from flwr.supercore.logger import console_handler

    logging.getLogger("flwr").removeHandler(console_handler)
    logging.getLogger("flwr").setLevel(logging.WARNING)


def say(text: str) -> None:
    _log.info("%s", text)


def note(text: str) -> None:
    """Like `notice`, but it reaches the log from inside `kept_private` too."""
    _log.warning("%s", text)


def fail(text: str) -> None:
    _log.error("%s", text)


def crash(error: Exception) -> None:
    """Not as an error, since a restart often mends it."""
    _log.info("stopped unexpectedly", exc_info=error)


@contextmanager
def kept_private(path: Path) -> Iterator[None]:
    """Send notices, warnings and the text of an error to `path`, and not to the log."""

    def divert(record: logging.LogRecord) -> bool:
        if not path.exists() or path.stat().st_size < _MOST_PRIVATE_BYTES:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            with os.fdopen(os.open(path, flags, 0o600), "w", errors="replace") as file:
                print(" ".join(record.getMessage().split()), file=file)
        return False

    loggers = [logging.getLogger(name) for name in ("fedpriv", "py.warnings")]
    for logger in loggers:
        logger.addFilter(divert)
    try:
        yield
    except Exception as error:
        notice(str(error))
        raise
    finally:
        for logger in loggers:
            logger.removeFilter(divert)
