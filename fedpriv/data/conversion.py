"""A user's rows as a schema's examples and clients. Nothing here is learnt from the rows."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data import partitions
from fedpriv.data.client_data import ClientData
from fedpriv.data.encoding import Encoder, category_codes
from fedpriv.data.examples import Examples, Schema, has_label
from fedpriv.data.own_row import OwnRowTable
from fedpriv.data.rows import CLIENTS, Rows, read_rows, require
from fedpriv.data.table import Table, operator_notice
from fedpriv.data.table_names import listed, quoted
from fedpriv.data.table_numbers import is_missing, is_number
from fedpriv.errors import InputError

_USUAL_TARGETS = ("y", "label", "target")


@dataclass(frozen=True)
class Owned:
    """Examples with each one's client, as an index into the sorted `ids`, if the rows name any."""

    examples: Examples
    source: str
    ids: Sequence[str] = ()
    owners: NDArray[np.int64] | None = None

    def held_out(self, *, one_per_client: bool = False) -> Examples:
        """The examples that have a target; for calibration, each client's first.

        There a client without any target keeps its place, so that it moves nobody else's record.
        """
        usable = has_label(self.examples.targets)
        if not usable.any():
            raise InputError(f"{self.source} has no row with a usable target. Check that column")
        rows = np.flatnonzero(usable)
        if one_per_client:
            owners = np.arange(len(usable)) if self.owners is None else self.owners
            labelled_first = np.lexsort((~usable, owners))
            firsts = labelled_first[np.unique(owners[labelled_first], return_index=True)[1]]
            rows = firsts[np.argsort(np.unique(owners, return_index=True)[1])]
        return self.examples.take(rows)


def feature_columns(schema: Schema) -> list[str]:
    return Encoder.from_json(schema.columns).bounds.names if schema.columns else []


def read_owner(
    path: Path, schema: Schema, client_column: str | None
) -> tuple[ClientData, list[str]]:
    """One owner's file as clients, and their ids. Without ids, row n is the client "row n"."""
    owned = convert(read_rows(path, feature_columns(schema)), schema, client_column)
    if owned.owners is None:
        ids = [f"row {number + 1}" for number in range(len(owned.examples))]
        return ClientData(
            schema, owned.examples, partitions.iid(np.arange(len(ids)), len(ids))
        ), ids
    return ClientData(schema, owned.examples, partitions.natural(owned.owners)[0]), list(owned.ids)


def read_held_out(path: Path, schema: Schema, client_column: str | None = None) -> Owned:
    """A test or calibration file. It need not have the client column."""
    return convert_held_out(read_rows(path, feature_columns(schema)), schema, client_column)


def convert_held_out(rows: Rows, schema: Schema, client_column: str | None = None) -> Owned:
    present = client_column is not None and rows.table.has(client_column)
    return convert(rows, schema, client_column if present else None)


def convert(rows: Rows, schema: Schema, client_column: str | None) -> Owned:
    """No cell's value is refused: a bad feature counts as missing, and a bad target as none."""
    if client_column is None and rows.inputs is not None and rows.table.has(CLIENTS):
        client_column = CLIENTS
    if client_column is not None:
        require(rows, client_column)
    targets = _targets(rows, schema)
    examples = Examples(convert_inputs(rows, schema, client_column=client_column), targets)
    if client_column is None:
        return Owned(examples, rows.source)
    ids, owners = _client_ids(rows.table, client_column)
    named = owners >= 0
    if not named.any():
        raise InputError(f"{rows.source}: {quoted(client_column)} holds no client id. Fill it in")
    if not named.all():
        _report(rows.table, ~named, client_column, "no client id")
        examples, owners = examples.take(named), owners[named]
    return Owned(examples, rows.source, ids, owners)


def _client_ids(table: Table, name: str) -> tuple[list[str], NDArray[np.int64]]:
    """Ids are text, so 007 is not 7. But 7.0 is, since one gap makes a data frame write it so."""
    texts, which = table.distinct(name)
    texts = [re.sub(r"^(-?\d+)\.0$", r"\1", t) if t.endswith(".0") else t for t in texts]
    ids = sorted({text for text in texts if not is_missing(text)})
    spellings: dict[str, str] = {}
    for text in ids:
        if (other := spellings.setdefault(text.casefold().lstrip("0"), text)) != text:
            operator_notice(
                f"{table.path}: {quoted(other)} and {quoted(text)} count as two clients, each with "
                "its own budget. If they are one person, spell the id one way"
            )
            break
    places = {text: place for place, text in enumerate(ids)}
    return ids, np.array([places.get(text, -1) for text in texts], np.int64)[which]


def _report(table: Table, left_out: NDArray[np.bool_], name: str, lack: str) -> None:
    row, count = int(left_out.argmax()), int(left_out.sum())
    operator_notice(
        f"{'1 row is' if count == 1 else f'{count:,} rows are'} left out for having {lack}. "
        f"First: {table.where(row)}: {quoted(table.cell(row, name))} in {quoted(name)}"
    )


def _for_numbers(table: Table, schema: Schema) -> Table:
    if schema.columns is None or schema.columns["from_data"]:
        return table
    ranges = dict(Encoder.from_json(schema.columns).bounds.ranges)
    if schema.task == "regression":
        shift, scale = schema.target_shift, schema.target_scale
        ranges[schema.target] = (shift - scale, shift + scale)
    return OwnRowTable.of(table, ranges)


def _target_name(table: Table, schema: Schema) -> str:
    others = _USUAL_TARGETS if schema.columns is None else ()
    return next(filter(table.has, (schema.target, *others)), schema.target)


def _targets(rows: Rows, schema: Schema) -> NDArray[Any]:
    table, name = rows.table, _target_name(rows.table, schema)
    require(rows, name)
    targets: NDArray[Any]
    if schema.task == "regression":
        values = _for_numbers(table, schema).numbers(name)
        with np.errstate(over="ignore"):
            targets = ((values - schema.target_shift) / schema.target_scale).astype(np.float32)
        lack = "no number as their target"
    else:
        classes = [label_text(label) for label in schema.classes]
        targets = category_codes(table, name, classes)
        if schema.columns is None and not any(map(is_number, classes)):
            numbered = category_codes(table, name, [str(code) for code in range(len(classes))])
            targets = np.maximum(targets, numbered)
        lack = f"no target among {listed(classes)}"
    if not has_label(targets).all():
        _report(table, ~has_label(targets), name, lack)
    return targets


def label_text(label: object) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def convert_inputs(
    rows: Rows, schema: Schema, *, strict: bool = False, client_column: str | None = None
) -> NDArray[Any]:
    """Inputs in their stored form. `strict`, for rows to predict, refuses bad cells."""
    if schema.columns is None:
        inputs = (
            _numbers_in_order(rows.table, schema, client_column)
            if rows.inputs is None
            else rows.inputs
        )
        return _shaped(inputs, schema, rows.source, strict)
    if rows.inputs is not None:
        raise InputError(
            f"{rows.source} is an array, but this model reads a table. Give named columns: "
            f"{listed(feature_columns(schema))}"
        )
    encoded = Encoder.from_json(schema.columns).encode(_for_numbers(rows.table, schema))
    if strict:
        encoded.refuse_unknown()
    encoded.report()
    return encoded.values.astype(np.float32)


def _numbers_in_order(table: Table, schema: Schema, client_column: str | None) -> NDArray[Any]:
    """A model of arrays reads a table as one flattened input a row."""
    others = filter(table.has, (_target_name(table, schema), client_column or CLIENTS))
    skipped = {table.position(name) for name in others}
    names = [name for place, name in enumerate(table.names) if place not in skipped]
    if len(names) != math.prod(schema.input_shape):
        raise InputError(
            f"{table.path} has {len(names)} columns of inputs, but the model takes "
            f"{math.prod(schema.input_shape)}, in order. Give those, or an .npz file"
        )
    return np.stack([table.numbers(name) for name in names], axis=1)


def _shaped(inputs: NDArray[Any], schema: Schema, source: str, strict: bool) -> NDArray[Any]:
    def squeezed(shape: Sequence[int]) -> list[int]:
        return [size for size in shape if size != 1]

    given, wanted = inputs.shape[1:], schema.input_shape
    if squeezed(given) != squeezed(wanted) and given != (math.prod(wanted),):
        raise InputError(
            f"{source} holds {len(inputs):,} inputs shaped {given}, but the model takes {wanted}. "
            "Reshape them, with one example along the first axis"
        )
    inputs = inputs.reshape(len(inputs), *wanted)
    if inputs.dtype.kind != "f" or np.isfinite(inputs).all():
        return inputs
    broken = ~np.isfinite(inputs)
    first = f"{source}, example {int(broken.reshape(len(inputs), -1).any(axis=1).argmax()) + 1}"
    if strict:
        raise InputError(f"{first}: an input is missing or not finite. Fill it in")
    operator_notice(f"{int(broken.sum()):,} inputs are not finite, and count as 0. First: {first}")
    return np.where(broken, 0, inputs)
