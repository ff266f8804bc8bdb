"""`state/`: the run's secrets and its last committed round, and the logs that follow commits."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedpriv.errors import FedprivError, describe
from fedpriv.files import (
    check_format,
    read_versioned_json,
    write_atomically,
    write_failure,
    write_json,
)
from fedpriv.learning.optimizers import Vector
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.numerics.randomness import Key
from fedpriv.runs.folder import RunFolder

FORMAT = 1
Line = dict[str, Any]


@dataclass(frozen=True)
class Secrets:
    """Written once. All noise and the schedule are regenerated from the key."""

    key: Key
    noise: NoisePlan | None
    fingerprint: str  # of the data and model that the run began with


@dataclass
class Progress:
    """Everything that a round changes. `totals` holds realised counts and seconds."""

    round: int
    weights: Vector
    optimizer: dict[str, Vector] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)


class State:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._secrets = folder.state / "secrets.json"
        self._checkpoint = folder.state / "checkpoint.safetensors"
        self._logs = {"public": folder.metrics_file, "realised": folder.state / "realised.jsonl"}
        self._log_sizes = dict.fromkeys(self._logs, 0)
        self._unlogged = dict.fromkeys(self._logs, "")

    @property
    def finished(self) -> bool:
        return self._folder.summary_file.exists() and not self._secrets.exists()

    def read_secrets(self) -> Secrets | None:
        if not self._secrets.exists():
            self._check_nothing_released(self._secrets)
            return None
        stored = read_versioned_json(self._secrets, FORMAT)
        done = self._read_checkpoint()[0]["round"] if self._checkpoint.exists() else 0
        noise = NoisePlan.from_json(stored["noise"], done) if stored["noise"] else None
        return Secrets(Key(bytes.fromhex(stored["key"])), noise, stored["fingerprint"])

    def write_secrets(self, secrets: Secrets) -> None:
        try:
            self._folder.state.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise write_failure(self._folder.state, error) from None
        stored = {
            "format": FORMAT,
            "key": secrets.key.material.hex(),
            "noise": secrets.noise.to_json() if secrets.noise else None,
            "fingerprint": secrets.fingerprint,
        }
        write_json(self._secrets, stored, secret=True)

    def _check_nothing_released(self, missing: Path) -> None:
        if self._folder.metrics_file.exists() or self._checkpoint.exists():
            raise FedprivError(
                f"{missing} is missing, and starting over would spend the privacy budget again. "
                "Begin a new run in a new folder"
            )

    def log(self, public: Line, realised: Line | None) -> None:
        """Queue a round's lines. They reveal its model, so they are written after its commit."""
        for name, line in (("public", public), ("realised", realised)):
            if line is not None:
                self._unlogged[name] += json.dumps(line, allow_nan=False) + "\n"

    def commit(self, progress: Progress) -> None:
        tensors = {f"optimizer.{name}": value for name, value in progress.optimizer.items()}
        header = {
            "format": FORMAT,
            "round": progress.round,
            "totals": progress.totals,
            "log_sizes": self._log_sizes,
            "unlogged": self._unlogged,
        }
        content = save({"weights": progress.weights, **tensors}, {"fedpriv": json.dumps(header)})
        write_atomically(self._checkpoint, content, secret=True)
        self._write_logs()

    def restore(self) -> Progress | None:
        """The last commit, with the logs brought level with it. An older one is refused."""
        if not self._checkpoint.exists():
            self._check_nothing_released(self._checkpoint)
            return None
        header, tensors = self._read_checkpoint()
        self._log_sizes, self._unlogged = header["log_sizes"], header["unlogged"]
        committed = self._log_sizes["public"] + len(self._unlogged["public"].encode())
        metrics = self._folder.metrics_file
        if metrics.exists() and metrics.stat().st_size > committed:
            raise FedprivError(
                f"{self._checkpoint} is older than {metrics.name}, and resuming from it would "
                "release rounds twice with the same noise. Begin a new run in a new folder"
            )
        self._write_logs()
        weights = tensors.pop("weights")
        optimizer = {name.removeprefix("optimizer."): value for name, value in tensors.items()}
        return Progress(header["round"], weights, optimizer, header["totals"])

    def _read_checkpoint(self) -> tuple[Line, dict[str, Vector]]:
        try:
            with safe_open(self._checkpoint, "np") as file:
                header = json.loads(file.metadata()["fedpriv"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise FedprivError(
                f"{self._checkpoint} is damaged ({describe(error)}). "
                "Begin a new run in a new folder"
            ) from None
        check_format(header.get("format"), FORMAT, self._checkpoint)
        return header, tensors

    def _write_logs(self) -> None:
        """Write at the committed offset, so that doing it again after a kill changes nothing."""
        for name, path in self._logs.items():
            content = self._unlogged[name].encode()
            if not content:
                continue
            mode = 0o666 if name == "public" else 0o600
            try:
                with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                    file.seek(min(self._log_sizes[name], file.seek(0, os.SEEK_END)))
                    file.write(content)
                    self._log_sizes[name] = file.truncate()
                    os.fsync(file.fileno())
            except OSError as error:
                raise write_failure(path, error) from None
            self._unlogged[name] = ""

    def destroy(self) -> None:
        """Delete the secrets, which marks the run as finished, and then the checkpoint."""
        for path in (self._secrets, self._checkpoint, *self._folder.state.glob(".*.draft")):
            path.unlink(missing_ok=True)
