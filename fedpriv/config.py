"""The config: its keys and defaults, and reading it from presets, files and overrides."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fedpriv import plugins
from fedpriv.errors import InputError, nearest, notice, unknown
from fedpriv.files import checked_encoding, read_toml

DEFAULT_PRESET = "digits-sstq"
BUILT_IN_DATA = ("digits", "fashion-mnist", "mnist", "cifar10")
IN_MEMORY = "in-memory"  # `data.dataset`, where the data was passed to `fedpriv.run`

CLIP_RANGE = (1e-12, 1e12)
SCATTERING = "scattering"  # the one `model.features` that is built in

Source = str | Path | Mapping[str, Any]
Count = Annotated[int, Field(ge=1, lt=2**62)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=4096)]
Norm = Annotated[float, Field(ge=CLIP_RANGE[0], le=CLIP_RANGE[1])]
Names = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class _Table(BaseModel):
    """A key that is None is left for the plan to fill in, or does not apply."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class TableOptions(_Table):
    """How a table's file is written. A config, a node's policy and the commands share these."""

    encoding: Annotated[str, AfterValidator(checked_encoding)] | None = None
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    separator: Annotated[str, Field(pattern=r'^[^"\r\n\w]$')] | None = None
    quotes: bool | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    sheet: str | None = None

    def table_options(self) -> dict[str, Any]:
        """Those that are set, without the keys of a config or policy that holds them."""
        return self.model_dump(include=set(TableOptions.model_fields), exclude_none=True)


class DataConfig(TableOptions):
    dataset: str = "digits"
    options: dict[str, Any] | None = None
    folder: str | None = None
    download: bool = False
    clients: Count | None = None
    partition: Literal["iid", "dirichlet", "natural", "resample"] | None = None
    alpha: Positive | None = None
    examples_per_client: Count | None = None
    test: Annotated[float, Field(gt=0, lt=1)] | str | None = None
    validation: Fraction = 0.0
    nodes: Count | None = None
    target: str | None = None
    client_column: str | None = None
    task: Literal["classification", "regression", "multi-label", "next-token"] | None = None
    label_columns: Annotated[list[str], Field(min_length=2)] | None = None
    vocabulary: (
        Annotated[int, Field(ge=2, le=2**24)] | Annotated[str, Field(min_length=1)] | None
    ) = None
    bounds: str | None = None
    reading: Literal[1, 2] | None = None
    text_column: Annotated[str, Field(min_length=1)] | None = None
    image_size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    grayscale: bool | None = None
    memory_mb: Annotated[float, Field(ge=0)] | None = None


class LoraConfig(_Table):
    rank: Annotated[int, Field(ge=1, le=1024)] = 8
    alpha: Count | None = None
    targets: Names | None = None


class Adaptation(_Table):
    """What of a model is trained, where that is not all that its code leaves unfrozen."""

    lora: LoraConfig | None = None
    train: Names | None = None


_ADAPTATION = "model.adaptation"  # no function can have an argument of this name


def split_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Adaptation]:
    """The options and the adaptation in `ModelConfig.arguments`."""
    options = dict(arguments)
    try:
        return options, Adaptation.model_validate(options.pop(_ADAPTATION, {}))
    except ValidationError:
        raise InputError(f"the options' {_ADAPTATION!r} is damaged. Copy the study's") from None


def is_pretrained(name: str) -> bool:
    """Whether it is a hub's publisher/model, or a folder, which a loaded config gives in full."""
    return "/" in name


class ModelConfig(_Table):
    name: str = "linear"
    features: str | None = None
    max_tokens: Count | None = None
    options: dict[str, Any] = {}
    loss: str | None = None
    dropout: bool | None = None
    lora: LoraConfig | None = None
    train: Names | None = None
    weights: str | None = None

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(lora=self.lora, train=self.train)

    @property
    def arguments(self) -> dict[str, Any]:
        """All that building it takes besides its name. A node's owner agrees to exactly these."""
        adaptation = self.adaptation.model_dump(exclude_none=True)
        return self.options | ({_ADAPTATION: adaptation} if adaptation else {})


class TrainingConfig(_Table):
    rounds: Count | None = None
    clients_per_round: Count | None = None
    optimizer: str = "sgd"
    optimizer_options: dict[str, Any] | None = None
    learning_rate: Positive | None = None
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_rounds: Annotated[int, Field(ge=0)] = 0
    momentum: Fraction | None = None
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    local_steps: Annotated[int, Field(ge=1, le=1000)] = 1
    local_epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    max_examples: Count | None = None
    local_learning_rate: Positive = 0.01
    local_momentum: Fraction | None = None
    proximal: Annotated[float, Field(ge=0)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    dropout: Fraction = 0.0
    average: Annotated[float, Field(ge=0, le=1)] | None = None
    augment_rotation: Annotated[float, Field(ge=0, le=180)] | None = None
    augment_shift: Fraction | None = None
    augment_flip: bool | None = None
    augment_erase: Annotated[float, Field(ge=0, le=1)] | None = None
    eval_every: Count | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    round_timeout: Positive = 120.0
    tensorboard: bool | None = None


class PrivacyConfig(_Table):
    mechanism: str = "sstq"
    trust: str | None = None
    honest_nodes: Count | None = None
    epsilon: Positive | None = None
    epsilon_per_report: Positive | None = None
    noise_multiplier: Annotated[float, Field(ge=1e-3, le=1e9)] | None = None
    noise_cohort: Count | None = None
    delta: Fraction | None = None
    clip: Norm | Literal["adaptive", "none"] = 1.0
    initial_clip: Norm | None = None
    clip_quantile: Annotated[float, Field(gt=0, lt=1)] | None = None
    value_bits: Count | None = None
    bands: Count | None = None
    sampling: str | None = None
    noise_memory_mb: Annotated[float, Field(ge=0)] | None = None
    options: dict[str, Any] = {}


class CalibrationConfig(_Table):
    records: Count | None = None
    data: str | None = None
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    inner_size: Count | None = None


class Config(_Table):
    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0)] | None = None
    code_folder: str | None = None
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    calibration: CalibrationConfig = CalibrationConfig()

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def dotted(self) -> dict[str, Any]:
        """Every key that is set, as `table.key`."""
        flat: dict[str, Any] = {}
        for table, values in self.as_dict().items():
            if isinstance(values, dict):
                flat |= {f"{table}.{key}": value for key, value in values.items()}
            else:
                flat[table] = values
        return flat

    def to_toml(self) -> str:
        return tomli_w.dumps({key: value for key, value in self.as_dict().items() if value != {}})

    def replace(self, overrides: Mapping[str, Any]) -> "Config":
        """A checked copy with dotted keys set; None removes a key."""
        return _validate(_overridden(self.as_dict(), overrides))


def preset_names() -> list[str]:
    files = resources.files("fedpriv.configs").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def preset_text(name: str) -> str:
    if name not in preset_names():
        raise InputError(
            f"{name!r} is neither a file nor a preset. The nearest preset is "
            f"{nearest(name, preset_names())!r}; `fedpriv presets` lists them all"
        )
    return resources.files("fedpriv.configs").joinpath(f"{name}.toml").read_text("utf-8")


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a preset, a file or a mapping. A file's paths are relative to that file."""
    folder = Path.cwd()
    if isinstance(source, Mapping):
        tables = copy.deepcopy(dict(source))
    elif Path(source).is_file() or Path(source).suffix.lower() == ".toml":
        tables, folder = read_toml(Path(source)), Path(source).resolve().parent
    else:
        tables = tomllib.loads(preset_text(str(source)))
    _anchor_paths(tables, folder)
    _drop_own_options(tables, overrides or {})
    tables = _overridden(tables, overrides or {})
    _anchor_paths(tables, Path.cwd())
    config = _validate(tables)
    if any(map(plugins.is_reference, _code_names(config))):
        config = config.replace({"code_folder": config.code_folder or str(folder)})
        plugins.prefer_folders(Path(str(config.code_folder)), Path.cwd())
    return config


def _drop_own_options(tables: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """The options of a user's class mean nothing to a shipped mechanism that takes its place."""
    privacy, chosen = tables.get("privacy"), overrides.get("privacy.mechanism")
    if not isinstance(privacy, dict) or chosen is None or plugins.is_reference(str(chosen)):
        return
    if plugins.is_reference(str(privacy.get("mechanism"))) and privacy.pop("options", None):
        notice(f"[privacy.options] is ignored: it belongs to {privacy['mechanism']}")


def _code_names(config: Config) -> tuple[str, ...]:
    return (
        config.data.dataset,
        config.model.name,
        config.model.features or "",
        config.model.loss or "",
        config.training.optimizer,
        config.privacy.mechanism,
        config.privacy.sampling or "",
        config.privacy.trust or "",
    )


def checked_table_options(given: Mapping[str, Any]) -> TableOptions:
    """Table options from flags or arguments, with a config's own messages for mistakes."""
    for key in given:
        if key not in TableOptions.model_fields:
            raise unknown("table option", key, TableOptions.model_fields)
    values = {k: list(v) if isinstance(v, tuple) else v for k, v in given.items() if v is not None}
    try:
        return _validate({"data": values}).data
    except InputError as error:
        raise InputError(str(error).removeprefix("data.")) from None


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML where it is valid TOML, else plain text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        try:
            return float(text)
        except ValueError:
            return text.strip()


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Read `table.key=value` settings. An empty value removes the key."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise InputError(f"cannot read --set {setting!r}: write it as table.key=value")
        overrides[key.strip()] = parse_value(text) if text.strip() else None
    return overrides


# At most one key of each group is set, so an override displaces the others.
_ALTERNATIVES = (
    ("privacy.epsilon", "privacy.epsilon_per_report", "privacy.noise_multiplier"),
    ("training.local_steps", "training.local_epochs"),
    ("calibration.records", "calibration.data"),
    ("data.target", "data.label_columns"),
)
# For the tasks that the usual default cannot do.
_TASK_MODELS: dict[str | None, str] = {"next-token": "lstm"}


def _overridden(tables: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    displaced = {
        other: None
        for group in _ALTERNATIVES
        for other in group
        if any(overrides.get(key) is not None for key in group)
    }
    for key, value in {**displaced, **overrides}.items():
        *parents, last = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"cannot set {key}: {parent} is not a table")
        if value is not None:
            table[last] = _plain(value)
        elif last in table or key in _known_keys():
            table.pop(last, None)
        else:
            raise _unknown_key(key)
    return tables


def _plain(value: Any) -> Any:
    """Paths and NumPy scalars, which callers in Python pass, as TOML's own types."""
    if isinstance(value, Path):
        return str(value)
    return value.item() if getattr(value, "shape", None) == () else value


_PATH_KEYS = ("data.dataset", "data.folder", "data.test", "data.bounds", "calibration.data")


def _anchor_paths(tables: dict[str, Any], folder: Path) -> None:
    for key in (*_PATH_KEYS, "model.weights", "code_folder"):
        parent, _, last = key.rpartition(".")
        table = tables.get(parent) if parent else tables
        value = table.get(last) if isinstance(table, dict) else None
        if not isinstance(table, dict) or not isinstance(value, str | Path):
            continue
        is_name = value in (*BUILT_IN_DATA, IN_MEMORY, "from-data")
        if not is_name and not plugins.is_reference(str(value)):
            table[last] = str(folder / Path(value).expanduser())
    # A hub's publisher/model looks like a path, so only a folder that exists is taken for one.
    model = tables.get("model")
    features = model.get("features") if isinstance(model, dict) else None
    if isinstance(model, dict) and isinstance(features, str | Path) and features != SCATTERING:
        place = folder / Path(features).expanduser()
        model["features"] = str(place if place.is_dir() else features)
    if isinstance(model, dict) and isinstance(name := model.get("name"), str | Path):
        place = folder / Path(name).expanduser()
        model["name"] = str(place if (place / "config.json").is_file() else name)


def _known_keys() -> list[str]:
    keys = []
    for name, field in Config.model_fields.items():
        keys.append(name)
        if isinstance(field.default, _Table):
            keys += [f"{name}.{key}" for key in type(field.default).model_fields]
    return keys + [f"model.lora.{key}" for key in LoraConfig.model_fields]


def _unknown_key(key: str) -> InputError:
    last = key.rpartition(".")[2].lower()
    misplaced = [known for known in _known_keys() if known.rpartition(".")[2] == last]
    guess = nearest(key, misplaced[:1] or _known_keys())
    return InputError(f"unknown config key {key!r}: did you mean {guess!r}?")


def _validate(tables: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(_whole_numbers(tables))
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        depth = 3 if first["loc"][:2] == ("model", "lora") else 2
        key = ".".join(str(part) for part in first["loc"][:depth])
        if first["type"] == "extra_forbidden":
            raise _unknown_key(key) from None
        if key == "privacy.clip" and isinstance(first["input"], str):
            first["msg"] = 'must be a number, "adaptive" or "none"'
        if key == "data.target" and isinstance(first["input"], list):
            first["msg"] = "must name one column (several labels go in data.label_columns)"
        rule = "must be a table" if first["type"] == "model_type" else first["msg"]
        rule = rule.replace("Input should", "must").removeprefix("Value error, ")
        value = first["input"]
        quoted = isinstance(value, str) and not isinstance(parse_value(value), str)
        remedy = ". Write it without quotes" if quoted else ""
        raise InputError(f"{key} {rule}, but is {value!r}{remedy}") from None
    keys = config.dotted()
    if config.training.local_steps == 1:  # its default, which every stored config spells out
        del keys["training.local_steps"]
    for group in _ALTERNATIVES:
        if len(both := [key for key in group if key in keys]) > 1:
            raise InputError(f"{both[0]} and {both[1]} are both set: keep one")
    if "name" not in config.model.model_fields_set and config.data.task in _TASK_MODELS:
        return config.replace({"model.name": _TASK_MODELS[config.data.task]})
    return config


def _whole_numbers(tables: dict[str, Any]) -> dict[str, Any]:
    """Let a count be written as 1e6. Options go to their owner as they are."""

    def convert(key: str, value: Any) -> Any:
        if isinstance(value, dict) and not key.endswith("options"):
            return _whole_numbers(value)
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return {key: convert(key, value) for key, value in tables.items()}
