"""The time that features take on several workers, with Ray's start, beside that on one.

It needs an idle machine. The examples are invented, and the text encoder is an untrained one of
MiniLM's size.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import transformers

from fedpriv.cli.common import print_table
from fedpriv.config import load_config
from fedpriv.data.examples import Examples, Schema
from fedpriv.features.extractors import choose
from fedpriv.features.transform import FeatureTransform
from fedpriv.runtime.hiring import on_demand, one_thread

WORDS = [f"word{number}" for number in range(1000)]
TRIED = 32


def scattering(folder, rng):
    schema = Schema("classification", (3, 96, 96), (0, 1))
    return "scattering", schema, lambda count: rng.integers(0, 256, (count, 3, 96, 96), np.uint8)


def text(folder, rng):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    config = transformers.BertConfig(vocab_size=len(vocabulary), **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(vocabulary)}).save_pretrained(
        folder
    )

    def texts(count):
        return np.array([" ".join(rng.choice(WORDS, 40)) for _ in range(count)], object)

    return str(folder), Schema("classification", (), (0, 1), text="text"), texts


def measure(kind, options):
    with tempfile.TemporaryDirectory() as scratch:
        name, schema, invent = kind(Path(scratch, "model"), np.random.default_rng(0))
        transform = FeatureTransform(
            choose(load_config({"model": {"features": name}}), schema), schema
        )
        with one_thread():
            transform(invent(1))
            began = time.perf_counter()
            transform(invent(TRIED))
        count = int(TRIED * options.seconds / (time.perf_counter() - began))
        examples, times, notes = Examples(invent(count), np.zeros(count)), [], set()
        for workers in (1, options.workers) * options.turns:
            with tempfile.TemporaryDirectory() as cache:
                began = time.perf_counter()
                with on_demand(workers, None, "cpu"):
                    transform.cached(examples, Path(cache), memory_mb=0)
                times.append(time.perf_counter() - began)
                notes |= {note.read_text() for note in Path(cache).glob("*.json")}
        assert len(notes) == 1  # a note holds the checksum of its features
    one, more = np.reshape(times, (-1, 2)).T
    seconds = (f"{np.median(own):.1f}" for own in (one, more))
    each = " ".join(map("{:.2f}".format, one / more))
    return kind.__name__, f"{count:,}", *seconds, f"{np.median(one / more):.2f}", each


def main():
    kinds = {kind.__name__: kind for kind in (scattering, text)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", choices=kinds, default=list(kinds))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=100, help="of work for one worker")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    header = "features", "examples", "one worker, s", f"{options.workers} workers, s", "ratio"
    print_table(
        (*header, "in each turn"), [measure(kinds[name], options) for name in options.features]
    )


if __name__ == "__main__":
    main()
