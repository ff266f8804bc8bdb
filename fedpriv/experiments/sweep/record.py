"""What a sweep's folder remembers, so that `--resume` never mixes results that differ in origin."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.config import load_config
from fedpriv.errors import InputError
from fedpriv.experiments.sweep.cells import Sweep
from fedpriv.files import read_versioned_json, write_json
from fedpriv.runs.fingerprint import Fingerprint
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.naming import require_empty

FORMAT = 1
RECORD = "sweep.json"
_DIGESTS = "digests.json"


@dataclass(frozen=True)
class Record:
    """`digests` holds, by run, those of its data and code. A sweep of release 0.1.0 has none."""

    out: Path
    public: dict[str, Any]
    digests: dict[str, Fingerprint]

    @property
    def diverged(self) -> dict[str, str]:
        """The cause, by run."""
        causes: dict[str, str] = self.public["diverged"]
        return causes

    def write(self) -> None:
        write_json(self.out / RECORD, self.public)
        # A digest of clients' data can confirm a guess about it.
        state = RunFolder(self.out).state
        state.mkdir(mode=0o700, exist_ok=True)
        write_json(state / _DIGESTS, {"format": FORMAT, "runs": self.digests}, secret=True)


def read_public(out: Path) -> dict[str, Any] | None:
    if not (out / RECORD).is_file():
        return None
    return _read(out / RECORD, {"config", "keys", "options", "grid", "seeds", "diverged"})


def open_record(sweep: Sweep, out: Path, *, resume: bool) -> Record:
    """For a new sweep, or one with the same config and keys as before. It may have grown."""
    before = read_public(out)
    if before is None:
        require_empty(out)
    elif not resume:
        raise InputError(f"{out} holds a sweep: add --resume to continue it, or choose a new --out")
    own = {name: repr(options) for name, options in sweep.options.items()}
    first = {"config": sweep.base().to_toml(), "keys": sorted(sweep.axes), "diverged": {}}
    before = before or first | {"options": own}
    if changed := _changes(before, sweep, own):
        raise InputError(
            f"these have changed since the sweep in {out} began: {', '.join(changed)}. "
            "Resume it as it was, with more values or seeds if you like, or choose a new --out"
        )
    now = {"format": FORMAT, "grid": sweep.grid, "seeds": sweep.seeds, "tune": list(sweep.tune)}
    path = RunFolder(out).state / _DIGESTS
    digests = _read(path, {"runs"})["runs"] if path.exists() else {}
    return Record(out, before | now | {"options": own | before["options"]}, digests)


def _changes(before: dict[str, Any], sweep: Sweep, options: dict[str, str]) -> list[str]:
    # Read again, a config gains the defaults of keys that are newer than it is.
    old, new = load_config(tomllib.loads(before["config"])).dotted(), sweep.base().dotted()
    return [
        *(key for key in old | new if old.get(key) != new.get(key)),
        *["the grid's keys"] * (before["keys"] != sorted(sweep.axes)),
        *(
            f"{n}'s options"
            for n, text in options.items()
            if before["options"].get(n, text) != text
        ),
    ]


def _read(path: Path, needed: set[str]) -> dict[str, Any]:
    content = read_versioned_json(path, FORMAT)
    if missing := needed - set(content):
        raise InputError(f"{path} is damaged: it has no {min(missing)}. Restore it")
    return content
