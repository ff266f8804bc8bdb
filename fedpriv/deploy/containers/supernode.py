"""Flower's own SuperNode, told to run no app itself, with shorter waits, and never left stuck.

Flower has no settings for the last two, so this adapter depends on the pinned version.
"""

import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.supercore import heartbeat
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli import flower_supernode

from fedpriv.deploy.keys import AUTHORITY_FILE
from fedpriv.deploy.layout import ALIVE, NodeFolder

# Flower pauses 3 s between polls and 0.5 s while an app works, which would dominate a round.
_PAUSE_SHARE = 0.15
_flowers_pull = start_client_internal._pull_and_store_message


def _pause(seconds: float) -> None:
    ALIVE.touch()  # the loop pauses only after the SuperLink has answered
    time.sleep(seconds * _PAUSE_SHARE)


def pull_or_leave(*, receive: Callable[[], Any], **others: Any) -> int | None:
    """Flower's pull of one message. If it breaks off, sign off, so that the node starts afresh.

    When a run stops in mid-pull, as on a server's resume, Flower keeps the message's task without
    its content. The executor would wait on that for over an hour, and answer nothing else.
    """
    began = False

    def watched() -> Any:
        nonlocal began
        received = receive()
        began = received is not None
        return received

    run_id = _flowers_pull(receive=watched, **others)
    if began and run_id is None:
        signal.raise_signal(signal.SIGTERM)
    return run_id


PATCHES = (
    (start_client_internal, "_pull_and_store_message", pull_or_leave),
    (start_client_internal, "time", SimpleNamespace(sleep=_pause)),
    # The SuperLink shuts a killed node out for two of these intervals: 20 s and not 60.
    (fleet_http_connection, "HEARTBEAT_DEFAULT_INTERVAL", HEARTBEAT_MIN_INTERVAL),
    (heartbeat, "HEARTBEAT_DEFAULT_INTERVAL", HEARTBEAT_MIN_INTERVAL),
)


def run(folder: Path, link: str, port: int) -> None:
    for module, name, value in PATCHES:
        setattr(module, name, value)
    sys.argv = [
        "flower-supernode",
        f"--superlink={link}",
        f"--root-certificates={folder / AUTHORITY_FILE}",
        f"--auth-supernode-private-key={NodeFolder(folder).key}",
        # In this mode the SuperNode only queues tasks, on a port that has no authentication.
        "--isolation=process",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    flower_supernode()
