"""Starting or joining Ray without contacting any other host. The one user of Ray's internals."""

import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from fedpriv import offline
from fedpriv.errors import FedprivError, InputError, describe

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)
# Ray asks a cloud metadata service about TPUs unless it is told that there are none.
NO_TPU = {"TPU": 0}

# Opts in to Ray's coming default, of which it would warn on every start.
_QUIET = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_NEEDLESS_PROCESSES = ("start_api_server", "start_monitor", "start_log_monitor")


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make any Ray started inside the block stay on this machine. Pass it `resources=NO_TPU`.

    Ray's API server probes cloud metadata addresses whatever its flags say, so it never starts.
    """
    with ExitStack() as stack:
        stack.enter_context(_environment({**offline.SILENT, **offline.LOOPBACK_ONLY, **_QUIET}))
        from ray._private import node, ray_constants

        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        for name in _NEEDLESS_PROCESSES:
            stack.enter_context(mock.patch.object(node.Node, name, lambda *_, **__: None))
        yield


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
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
def ray_session(workers: int, address: str | None) -> Iterator[None]:
    """Use the caller's Ray if it runs; else join `address`, or start a private one and end it."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Ray installs its own handler and leaves it there.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if address is None:
            _start(stack, workers)
        else:
            _join(stack, address)
        yield


def _start(stack: ExitStack, workers: int) -> None:
    stack.callback(_reload_token)  # last of all, once the token has left the environment
    # The token keeps this machine's other users from running code in the cluster.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(_environment({**token, **ONE_THREAD}))
    stack.enter_context(loopback_only())
    import ray

    # Unix socket paths are limited to 107 bytes, so a long TMPDIR cannot be used.
    short = len(tempfile.gettempdir()) <= 20
    folder = tempfile.mkdtemp(prefix="fedpriv-", dir=None if short else "/tmp")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.callback(ray.shutdown)
    _reload_token()
    ray.init(
        address="local",
        num_cpus=workers,
        resources=dict(NO_TPU),
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=folder,
    )


def _reload_token() -> None:
    """Ray caches the first token that a process sees, and the mode in force at its import."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _join(stack: ExitStack, address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto":
        # Ray would retry a dead address for many minutes.
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"no Ray cluster answers at {address!r} ({describe(error)}). "
                "Give its head's HOST:PORT, or leave out --ray-address"
            ) from None
    if host in ("localhost", "[::1]") or host.startswith("127."):
        stack.enter_context(loopback_only())
    import ray

    stack.callback(ray.shutdown)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:
        raise FedprivError(f"cannot join the Ray cluster at {address}: {describe(error)}") from None
