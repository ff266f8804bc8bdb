"""A next-character model with Shakespeare's speakers as clients, beside a bigram model.

python benchmarks/shakespeare.py FILE    # karpathy/char-rnn's data/tinyshakespeare/input.txt

A speech begins with its speaker's name and a colon, and ends at an empty line. A fifth of the
speakers are held out whole. Every model is scored on each character of their speeches.
"""

import argparse
import logging
import string
import tempfile
import time
from pathlib import Path

import numpy as np

import fedpriv
from fedpriv.cli.common import print_table
from fedpriv.config import parse_overrides

# Fixed in advance. Any other character counts as one unknown token.
CHARACTERS = string.ascii_letters + " \n,.;:!?'-"
CONFIG = {
    "seed": 1,
    "data": {"task": "next-token", "vocabulary": CHARACTERS},
    "model": {"max_tokens": 80, "options": {"hidden": 128}},
    "training": {
        "rounds": 300,
        "clients_per_round": 10,
        "local_epochs": 1,
        "max_examples": 32,
        "batch_size": 8,
        "local_learning_rate": 2.0,
        "momentum": 0.9,
        "average": 0.1,
    },
    "privacy": {"clip": 1.0},
}
RUNS = {
    "none": {"privacy.mechanism": "none"},
    "bisr": {
        "privacy.mechanism": "bisr",
        "privacy.sampling": "fixed",
        "privacy.epsilon": 4.0,
        "privacy.delta": 1e-6,
        "privacy.noise_cohort": 1000,
    },
}

Speeches = dict[str, list[str]]


def read_speeches(path: Path) -> tuple[Speeches, Speeches]:
    """The columns `client` and `text`, of the training speakers and of the held-out ones."""
    blocks = (block.strip().partition(":\n") for block in path.read_text("utf-8").split("\n\n"))
    rows = [(speaker, speech) for speaker, _, speech in blocks if speech]
    speakers = np.random.default_rng(0).permutation(sorted({speaker for speaker, _ in rows}))
    held_out = set(speakers[: len(speakers) // 5])

    def part(is_test: bool) -> Speeches:
        own = [row for row in rows if (row[0] in held_out) == is_test]
        return {"client": [row[0] for row in own], "text": [row[1] for row in own]}

    return part(False), part(True)


def bigram_perplexity(train: Speeches, test: Speeches) -> float:
    """With additive smoothing, by the constant that suits the test speakers best."""
    ids, size = {c: token for token, c in enumerate(CHARACTERS, 2)}, len(CHARACTERS) + 2

    def counts(speeches: Speeches) -> np.ndarray:
        found = np.zeros((size, size))
        for text in speeches["text"]:
            tokens = [0, *(ids.get(character, 1) for character in text)]
            np.add.at(found, (tokens[:-1], tokens[1:]), 1)
        return found

    seen, asked = counts(train), counts(test)
    smoothed = (seen + constant for constant in np.logspace(-3, 0, 7))
    logs = (np.log(own / own.sum(axis=1, keepdims=True)) for own in smoothed)
    return min(float(np.exp(-(asked * own).sum() / asked.sum())) for own in logs)


def trained(train: Speeches, test: Speeches, overrides: dict) -> tuple[str, ...]:
    began = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        run = fedpriv.run(CONFIG, overrides=overrides, data=(train, test), out=out, workers=0)
    summary, noise = run.summary, "none"
    if larger := summary["privacy"].get("simulated"):
        noise = (
            f"as for {larger['clients_per_round']:,} of {larger['clients']:,} clients a round, at "
            f"ε = {larger['epsilon']:.3g}, δ = {larger['delta']:g}"
        )
    return (
        f"LSTM of {summary['parameters']:,} weights",
        noise,
        f"{summary['perplexity']:.2f}",
        f"{summary['accuracy']:.1%}",
        f"{time.process_time() - began:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    train, test = read_speeches(arguments.file)
    for name, part in (("training", train), ("test", test)):
        characters = sum(map(len, part["text"]))
        print(f"{name}: {len(set(part['client']))} speakers, {characters:,} characters")
    rows = [("bigram", "none", f"{bigram_perplexity(train, test):.2f}", "", "")]
    settings = parse_overrides(arguments.set)
    rows += [trained(train, test, RUNS[name] | settings) for name in arguments.runs]
    print_table(("model", "noise", "perplexity", "accuracy", "core-seconds"), rows)


if __name__ == "__main__":
    main()
