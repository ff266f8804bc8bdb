"""A sweep's grid: which configs it stands for, and the folder of each."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedpriv import plugins
from fedpriv.config import Config, Source, load_config, parse_value
from fedpriv.errors import InputError, notice

Grid = dict[str, list[Any]]
Setting = dict[str, Any]

MECHANISM = "privacy.mechanism"
VALIDATION = "data.validation"
_DEFAULT_VALIDATION = 0.1
_MOST_CELLS = 10_000
_LONGEST_NAME = 160


def parse_grid(axes: Iterable[str]) -> Grid:
    """Read `table.key=a,b,c`. An empty value leaves the key unset."""
    grid: Grid = {}
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        if not key or not text:
            raise InputError(f"cannot read --grid {axis!r}: write it as table.key=a,b,c")
        if key in grid:
            raise InputError(f"--grid names {key} twice: give all its values once, between commas")
        values = parse_value(f"[{text}]")
        if not isinstance(values, list):
            values = [parse_value(part) if part.strip() else None for part in text.split(",")]
        try:
            json.dumps(values, allow_nan=False)
        except (TypeError, ValueError):
            raise InputError(f"--grid {axis!r} holds a date, NaN or infinity: quote it") from None
        grid[key] = [value for place, value in enumerate(values) if value not in values[:place]]
    return grid


def value_text(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value)


def setting_text(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in setting.items())


@dataclass(frozen=True)
class Cell:
    """One run: a setting of the grid's keys, and a seed."""

    name: str
    setting: Setting
    config: Config


@dataclass(frozen=True)
class Sweep:
    """`options` gives a mechanism its own [privacy.options], in place of the config's."""

    source: Source
    overrides: Mapping[str, Any]
    grid: Grid
    seeds: int = 1
    options: Mapping[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def axes(self) -> Grid:
        """The grid without `seed`, whose values are repeats and not settings."""
        return {key: values for key, values in self.grid.items() if key != "seed"}

    def base(self) -> Config:
        return load_config(self.source, self.overrides)

    def with_validation(self) -> "Sweep":
        """Set clients aside to choose on, unless the user has said how many."""
        if VALIDATION in {**self.overrides, **self.grid} or self.base().data.validation:
            return self
        notice(
            f"{_DEFAULT_VALIDATION:.0%} of the clients are set aside to choose the best setting. "
            f"--set {VALIDATION}=0 trains on all, and chooses none"
        )
        overrides = {**self.overrides, VALIDATION: _DEFAULT_VALIDATION}
        return Sweep(self.source, overrides, self.grid, self.seeds, self.options)

    def cells(self) -> list[Cell]:
        """Every run, with its config checked."""
        base, count = self.base(), len(self.grid.get("seed", ())) or self.seeds
        for values in self.axes.values():
            count *= len(values)
        if count > _MOST_CELLS:
            raise InputError(f"the sweep has {count:,} runs: keep it within {_MOST_CELLS:,}")
        if "seed" in self.grid and self.seeds != 1:
            raise InputError("--seeds and a grid over seed are both given: keep one")
        numbers = self.grid.get("seed") or [(base.seed or 0) + i for i in range(self.seeds)]
        seeded = base.seed is not None or "seed" in self.grid
        cells = []
        for values, number in itertools.product(itertools.product(*self.axes.values()), numbers):
            setting = dict(zip(self.axes, values, strict=True))
            seed = {"seed": number} if seeded else {}
            overrides = {**self._options(base, setting), **self.overrides, **setting, **seed}
            name = _folder_name(setting | (seed or {"repeat": number}))
            cells.append(Cell(name, setting, load_config(self.source, overrides)))
        return cells

    def _options(self, base: Config, setting: Setting) -> dict[str, Any]:
        own = base.privacy.mechanism
        mechanism = str(setting.get(MECHANISM, own))
        if mechanism in self.options:
            return {"privacy.options": dict(self.options[mechanism])}
        # The options of a user's class mean nothing to any other mechanism.
        return {"privacy.options": {}} if mechanism != own and plugins.is_reference(own) else {}


def _folder_name(setting: Setting) -> str:
    """Readable where the values allow it, and never the same for two settings."""
    exact = ",".join(f"{key}={value_text(setting[key])}" for key in sorted(setting))
    safe = re.sub(r"[^A-Za-z0-9.,=_+-]", "_", exact)[:_LONGEST_NAME]
    digest = hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:10]
    return safe if safe == exact else f"{safe}-{digest}"
