"""What a folder of data holds. It imports no reader, so that the presets start sooner."""

import re
from pathlib import Path

_PART_SUFFIXES = (".parquet", ".parq", ".pq")
_LEAF_START = re.compile(rb'\{\s*"(users|num_samples|user_data|hierarchies)"')


def table_parts(folder: Path) -> list[Path]:
    """A table's Parquet parts or, where it has none, the JSON files that LEAF writes."""
    visible = sorted(
        path
        for path in folder.rglob("*")
        if not any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
    )
    parts = [path for path in visible if path.suffix.lower() in _PART_SUFFIXES and path.is_file()]
    return parts or [path for path in visible if path.suffix.lower() == ".json" and _is_leaf(path)]


def _is_leaf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _LEAF_START.search(file.read(128)) is not None
    except OSError:
        return False
