"""Starting a command from outside the cluster, through Ray's Jobs API, and getting its folder."""

import asyncio
import base64
import hashlib
import json
import logging
import os
import re
import secrets
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from fedpriv.errors import FedprivError, InputError, describe, notice, unknown
from fedpriv.files import write_failure
from fedpriv.runtime import patching
from fedpriv.runtime.cluster import access, job
from fedpriv.runtime.cluster.machine import require_jobs_api
from fedpriv.runtime.ray_launcher import loopback_only
from fedpriv.version import __version__

MOST_BYTES = 100_000_000  # that the Jobs API takes
_COMMANDS = ("run", "sweep")
_ENTRYPOINT = f"python -m {job.__name__}"


def submit(address: str, arguments: Sequence[str], send: Sequence[Path], out: Path) -> int:
    """Show the command's output, and return its exit status."""
    if arguments[0] not in _COMMANDS:
        raise unknown("command to submit", arguments[0], _COMMANDS)
    resume, here, out = "--resume" in arguments, Path.cwd(), out.resolve()
    if out.is_file() or (not resume and out.exists() and any(out.iterdir())):
        raise InputError(f"{out} is not empty: give --out a new or empty folder")
    # The name follows the folder, so that `--resume` finds the job again.
    name = hashlib.sha256(os.fsencode(out)).hexdigest()[:16]
    order = job.Submission(__version__, name, list(arguments), str(here), str(out))
    named = [Path(word) for word in arguments[1:] if word.endswith(".toml") and "=" not in word]
    with tempfile.TemporaryDirectory(prefix="fedpriv-") as upload:
        own = [path for path in named if path.is_file()]
        pack([*send, *own], Path(upload, job.FILES))
        Path(upload, job.ORDER_FILE).write_text(json.dumps(asdict(order)))
        Path(upload, "nonce").write_text(secrets.token_hex())  # Ray never unpacks one upload twice
        require_jobs_api()
        with loopback_only(), access.using_token(access.read_token()):
            client = _client(address)
            try:
                return _carry_out(client, order, upload)
            except (OSError, RuntimeError, _network_error()) as error:
                raise FedprivError(
                    f"lost the head at {address} ({describe(error)}). Once it is back, give the "
                    "same command with --resume"
                ) from error


def _network_error() -> type[Exception]:
    from ray.dashboard.modules.job import sdk

    kind: type[Exception] = vars(sdk)["aiohttp"].ClientError
    return kind


def pack(paths: Sequence[Path], target: Path) -> None:
    """Under their paths from the current folder."""
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        total = 0
        for file in dict.fromkeys(file for path in paths for file in _files(path)):
            if (total := total + file.stat().st_size + 4 * len(bytes(file)) + 100) > MOST_BYTES:
                raise InputError(
                    f"with {file}, the files to send pass the {MOST_BYTES // 10**6} MB that Ray's "
                    "Jobs API takes. Copy large data to the head, and name its full path there"
                )
            archive.write(file)


def _files(path: Path) -> Iterator[Path]:
    """Of a folder, all but hidden files, bytecode, and what runs keep secret."""
    path = Path(os.path.relpath(path))
    if not path.exists() or ".." in path.parts:
        raise InputError(
            f"cannot send {path}: it must exist within the current folder. Check the path, or "
            "submit from a folder that holds it"
        )
    if path.is_file():
        yield path
    for folder, inner, names in os.walk(path, followlinks=True):
        skipped = {"__pycache__", *["state"] * ("config.toml" in names or "sweep.json" in names)}
        inner[:] = sorted(name for name in set(inner) - skipped if not name.startswith("."))
        found = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, found)


def _client(address: str) -> Any:
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    url = address if "://" in address else f"http://{address}"
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", url):
        raise InputError(f"{address!r} is not the Jobs API's address: give http://HOST:PORT")
    try:
        # Otherwise RAY_ADDRESS would win, and the files might go to another cluster.
        with patching.environment({"RAY_API_SERVER_ADDRESS": url}):
            return JobSubmissionClient(url)
    except AuthenticationError:
        raise access.wrong_token(address) from None
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise InputError(
            f"no Jobs API answers at {url} ({describe(error)}). Start the head with `fedpriv "
            "cluster head --jobs`, and give the address that it prints for jobs"
        ) from None


def _carry_out(client: Any, order: job.Submission, upload: str) -> int:
    for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
        logging.getLogger(name).setLevel(logging.ERROR)
    label = {"fedpriv": order.name}
    known = (own for own in client.list_jobs() if own.metadata == label and own.submission_id)
    if running := next((own.submission_id for own in known if not own.status.is_terminal()), None):
        if "--resume" not in order.arguments:
            raise InputError(f"a job for {order.out} is running: add --resume to follow it")
        notice("the job is still running, so this follows it")
    else:
        running = client.submit_job(
            entrypoint=_ENTRYPOINT, runtime_env={"working_dir": upload}, metadata=label
        )
    with tempfile.TemporaryFile() as packed:
        log = Log(packed)
        try:
            asyncio.run(_follow(client, running, log.read))
        except KeyboardInterrupt:
            with suppress(OSError, RuntimeError):
                client.stop_job(running)
            raise
        if log.ending is None:
            raise RuntimeError(client.get_job_info(running).message)
        arrived = log.unpack(Path(order.out))
    status = int(log.ending["status"])
    print(end=log.ending["output"], flush=True)
    if arrived and status == 0:
        forgetting = client.submit_job(entrypoint=f"{_ENTRYPOINT} {order.name}")
        asyncio.run(_follow(client, forgetting, lambda text: None))
    return status if status >= 0 else 1


async def _follow(client: Any, submission: str, read: Callable[[str], None]) -> None:
    async for text in client.tail_job_logs(submission):
        read(text)


class Log:
    """A job's log as it arrives. Messages are shown, and the folder's pieces go to `packed`."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed, self._rest = packed, ""
        self.ending: dict[str, Any] | None = None

    def read(self, text: str) -> None:
        *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            # The command's last message may lack its line break.
            message, mark, content = re.split(f"({job.PIECE}|{job.END}|$)", line, maxsplit=1)
            if message and not re.search("Runtime env is setting up|^Running entrypoint", message):
                print(message, file=sys.stderr, flush=True)
            if mark == job.PIECE:
                self._packed.write(base64.b64decode(content))
            elif mark == job.END:
                self.ending = json.loads(content)

    def unpack(self, out: Path) -> bool:
        """Whether a folder came."""
        if not self._packed.tell():
            return False
        try:
            with zipfile.ZipFile(self._packed) as archive:
                archive.extractall(out)
            for state in out.rglob("state"):
                state.chmod(0o700)
            os.sync()  # the head's copy goes next
        except OSError as error:
            raise write_failure(out, error) from None
        return True
