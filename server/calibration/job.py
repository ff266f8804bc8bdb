"""The calibration job: a private map of a model's probabilities, and the record of its cost."""

import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.accounting.delta import weak_delta
from fedpriv.errors import InputError, notice
from fedpriv.files import write_atomically
from fedpriv.numerics import rounding
from fedpriv.numerics.randomness import Key
from fedpriv.regression.fastmix import SEEDED
from fedpriv.regression.problem import Floats, Map, Problem
from fedpriv.reports.publish import refresh
from fedpriv.reports.reliability import reliability_svg
from fedpriv.runs import probability_map as stored
from fedpriv.runs.folder import RunFolder
from fedpriv.runtime.pool import Pool
from fedpriv.server.calibration.fit import calibration_problem, calibration_settings, fit_map
from fedpriv.server.calibration.spend_book import SpendBook

Record = dict[str, Any]


@dataclass(frozen=True)
class Predictions:
    """A model's probabilities for some records, and their class numbers."""

    probabilities: Floats
    labels: NDArray[np.int64]


def pool_map(pool: Pool, problem: Problem) -> Map:
    """Run a solver's shards on the pool, which gets the problem once."""
    shared = pool.share(problem)
    return lambda function, items: pool.map(function, shared, items)


def calibrate_run(
    folder: RunFolder,
    records: Predictions,
    test: Predictions,
    *,
    epsilon: float,
    delta: float,
    inner_size: int | None,
    planned: int | None,
    key: Key,
    seeded: bool,
    pool: Pool,
    book: SpendBook | None = None,
) -> Record:
    """Spend (ε, δ) on a new map, and return the summary's entry. The caller holds the folder.

    `planned` is the number of records that the config asks for. A file's own count is never
    published. A deployment's `book` holds what its other runs have spent.
    """
    classes = records.probabilities.shape[1]
    settings = calibration_settings(classes, epsilon, delta, inner_size)
    record = read_record(folder) or {"spends": [], "map": None, "before": None, "after": None}
    spends = record["spends"]
    spend = {
        "epsilon": float(epsilon),
        "delta": float(delta),
        "records": planned,
        "inner_size": min(filter(None, (inner_size, planned)), default=None),
        "seeded": seeded,
    }
    # A job that was cut short, and is repeated with the same key, records and settings, draws the
    # same noise and gives the same map. That is one release. Anything else is a new one.
    pending = {**spend, "pending": _receipt(key, records, spend)}
    if spends[-1:] != [pending]:
        spends.append(pending)
    if book is not None:
        record["earlier"] = book.enter(folder, record)
    record["privacy"] = _total(spends, record.get("earlier", []))
    stored.write_calibration(folder.path, record)
    _update_summary(folder, record)

    problem = calibration_problem(records.probabilities, records.labels)
    noise_key = key.derive("calibration", len(spends))
    matrix, kept = fit_map(problem, settings, noise_key, pool_map(pool, problem))
    before = stored.calibration_metrics(test.probabilities, test.labels)
    after = stored.calibration_metrics(stored.apply_map(matrix, test.probabilities), test.labels)
    spends[-1] = spend
    record |= {"map": matrix.tolist(), "kept": kept, "before": before, "after": after}
    stored.write_calibration(folder.path, record)
    if kept < 0.5:
        notice(
            f"the calibration job's correction was mostly noise, so only {kept:.0%} of it is kept. "
            "If the model needs one, use more records, or a larger ε"
        )
    return publish(folder, record)


def read_record(folder: RunFolder) -> Record | None:
    """The stored record, which must hold every spend that the summary knows of."""
    record = stored.read_calibration(folder.path)
    known = folder.read_summary().get("calibration", {}).get("privacy", {}).get("jobs", 0)
    if known > len([*record["spends"], *record.get("earlier", [])] if record else ()):
        raise InputError(
            f"{folder.path / stored.RECORD_FILE} is missing or older than summary.json, and holds "
            "the privacy already spent. Restore it"
        )
    return record


def publish(folder: RunFolder, record: Record) -> Record:
    """Bring the folder's other files level with a finished record. Safe to repeat."""
    write_atomically(folder.path / stored.DIAGRAM_FILE, reliability_svg(record))
    entry = _update_summary(folder, record)
    refresh(folder.path)
    return entry


def _receipt(key: Key, records: Predictions, spend: Record) -> str:
    """Identifies a job, and without the key says nothing of its records."""
    digest = hashlib.sha256(json.dumps(spend).encode())
    digest.update(records.probabilities.tobytes() + records.labels.tobytes())
    return key.derive("receipt", digest.hexdigest()).material.hex()


def _total(own: list[Record], earlier: list[Record]) -> Record:
    spends = [*earlier, *own]
    epsilon, delta = (math.fsum(spend[name] for spend in spends) for name in ("epsilon", "delta"))
    caveats = [
        "This ε protects the calibration records, one a person, over all calibration jobs so far. "
        "It stands beside the training ε, which protects other people, and is not added to it.",
        "The metrics come from the test set, and are outside the guarantee.",
        rounding.CAVEAT,
    ]
    if weak := weak_delta(delta, own[-1]["records"]):
        caveats.append(weak)
    if earlier:
        spent = math.fsum(spend["epsilon"] for spend in earlier)
        caveats.append(f"It includes ε = {spent:g} from this deployment's other runs.")
    if any(spend["seeded"] for spend in spends):
        caveats.append(SEEDED)
    return {
        "trust": "central",
        "unit": "record",
        "adjacency": "zero-out",
        "epsilon": epsilon,
        "delta": min(1.0, delta),
        "jobs": len(spends),
        "caveats": caveats,
    }


def _update_summary(folder: RunFolder, record: Record) -> Record:
    stages = ("before", "after") if record["map"] else ()
    entry: Record = {stage: {m: record[stage][m] for m in stored.METRICS} for stage in stages}
    entry["privacy"] = record["privacy"]
    entry["spends"] = [
        {name: value for name, value in spend.items() if name != "pending"}
        for spend in record["spends"]
    ]
    folder.write_summary(folder.read_summary() | {"calibration": entry})
    return entry
