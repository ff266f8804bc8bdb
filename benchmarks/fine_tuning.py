"""Fine-tuning hub models: LoRA on Banking77, for classes and as a chat, and a ResNet's last block.

python benchmarks/fine_tuning.py banking77 FOLDER  # with banking77-{train,test}.csv
python benchmarks/fine_tuning.py opacus FOLDER     # the same; `make benchmark` installs Opacus
python benchmarks/fine_tuning.py chat FOLDER       # the same files, made into conversations
python benchmarks/fine_tuning.py resnet FOLDER     # with class folders of images

With --out the runs are kept, so a second call goes on from the first.
"""

import argparse
import copy
import csv
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import numpy as np
import torch
from features import NOISES, accuracy, banking77
from peers import PEERS
from torch import nn

import fedpriv
from fedpriv.cli.common import print_table
from fedpriv.config import load_config, parse_overrides
from fedpriv.server.preparation import prepare

LORA = Path(__file__).parents[1] / "examples/text/config.toml"
RATES = {"no noise": 0.5, "BISR": 0.4, "DP-SGD": 0.25}
RESNET = {
    "model": {"name": "timm/resnet18.a1_in1k", "train": ["layer4.1"]},
    "training": {"rounds": 10, "clients_per_round": 100, "learning_rate": 0.2, "eval_every": 10},
    "privacy": {"mechanism": "none"},
}
CHAT = Path(__file__).parents[1] / "examples/chat/config.toml"
INTENTS, CONVERSATIONS = 10, {"train": 600, "test": 60}
SYSTEM, PROMPT = "Name the intent.", "I ordered my card two weeks ago. Where is it?"
OPACUS_BATCH = 32


def arms(task: str, folder: Path) -> dict[str, tuple[object, dict]]:
    if task == "resnet":
        return {"no noise": (RESNET, {"data.dataset": folder})}
    # In one process, more nodes would only make the batches of like length less full.
    data = banking77(folder) | {"data.nodes": 1}
    return {
        name: (LORA, data | keys | {"training.learning_rate": RATES[name]})
        for name, keys in NOISES.items()
    }


class Opacus:
    """DP-SGD on the same module. A physical batch is padded to its longest text."""

    def __init__(self, model: nn.Module, examples, cohort: int, by_length: bool) -> None:
        from opacus import GradSampleModule
        from opacus.optimizers import DPOptimizer

        model = copy.deepcopy(model).train()  # as Opacus asks; dropout stays off, as in fedpriv
        model.sorts = False
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        self._model, self._examples, self._cohort = GradSampleModule(model), examples, cohort
        plain = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0, 0.9)
        self._optimizer = DPOptimizer(
            plain, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=cohort
        )
        self._rng, self._by_length = np.random.default_rng(0), by_length

    def round(self) -> None:
        chosen = self._examples.take(self._rng.permutation(len(self._examples))[: self._cohort])
        tokens, targets = torch.from_numpy(chosen.inputs).long(), torch.from_numpy(chosen.targets)
        lengths = (tokens >= 0).sum(1)
        order = lengths.argsort() if self._by_length else torch.arange(len(tokens))
        batches = order.split(OPACUS_BATCH)
        for rows in batches:
            scores = self._model(tokens[rows, : lengths[rows].max()])
            nn.functional.cross_entropy(scores, targets[rows]).backward()
            self._optimizer.signal_skip_step(rows is not batches[-1])
            self._optimizer.step()
            self._optimizer.zero_grad()


def beside_opacus(folder: Path, changes: dict, out: Path, rounds: int, unsorted: bool) -> None:
    """Processor time on one thread, in turns round by round. The first round does not count."""
    sys.path.append(str(PEERS))
    warnings.filterwarnings("ignore", "Full backward hook")
    keys = arms("banking77", folder)["DP-SGD"][1] | {"privacy.sampling": "fixed"}
    keys |= {"training.rounds": rounds + 2} | changes
    task, data = prepare(load_config(LORA, keys))
    cohort = task.config.training.clients_per_round
    name = "Opacus" if unsorted else "Opacus, sorted by length"
    rival = Opacus(task.model, data.examples, cohort, by_length=not unsorted)
    ends: list[float] = []

    def take_turns(line: dict) -> bool:
        ends.append(time.process_time())
        rival.round()
        ends.append(time.process_time())
        return line["round"] > rounds

    fedpriv.run(LORA, keys, out=out / "speed", workers=0, callbacks=[take_turns])
    ours, theirs = np.diff(ends)[1:].reshape(rounds, 2).T
    low, middle, high = np.quantile(theirs / ours, (0.25, 0.5, 0.75))
    rates = (f"{cohort / median(own):.1f}" for own in (ours, theirs))
    print_table(
        ("fedpriv, clients/s", name, "median ratio", "its quartiles"),
        [(*rates, f"{middle:.2f}", f"{low:.2f} to {high:.2f}")],
    )


def write_conversations(folder: Path, part: str, out: Path) -> Path:
    """A question, with its intent as the answer, for some rows of the file's first intents."""
    with (folder / f"banking77-{part}.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    intents = list(dict.fromkeys(intent for _, intent in rows))[:INTENTS]
    rows = [(text, intent.replace("_", " ")) for text, intent in rows if intent in intents]
    with (path := out / f"{part}.jsonl").open("w", encoding="utf-8") as file:
        for row in np.random.default_rng(0).permutation(len(rows))[: CONVERSATIONS[part]]:
            turns = zip(("system", "user", "assistant"), (SYSTEM, *rows[row]), strict=True)
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)
    return path


def chat(folder: Path, changes: dict, out: Path) -> None:
    """Exact metrics on the test set's answers. Before training, the adapters add nothing."""
    out.mkdir(parents=True, exist_ok=True)
    train, test = (write_conversations(folder, part, out) for part in CONVERSATIONS)
    data, rows = {"data.dataset": train, "data.test": test, "data.nodes": 1} | changes, []

    def measure(name: str, predictor: fedpriv.Predictor, seconds: float | None) -> None:
        found = predictor.evaluate(test)
        answer = predictor.generate(PROMPT, system=SYSTEM, max_tokens=16)
        rows.append((name, found["perplexity"], f"{found['accuracy']:.1%}", seconds, answer))
        print(*rows[-1], file=sys.stderr, flush=True)

    for name, keys in {"private": {}, "no noise": {"privacy.mechanism": "none"}}.items():
        place, start = out / f"chat-{name.replace(' ', '-')}", time.process_time()
        fedpriv.run(CHAT, data | keys, out=place, workers=0, resume=place.exists())
        measure(name, predictor := fedpriv.load(place), time.process_time() - start)
    for name, weight in predictor.model.named_parameters():
        weight.detach().mul_(".lora_B." not in name)
    measure("before", predictor, None)
    print_table(("model", "perplexity", "tokens right", "processor seconds", PROMPT), rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=("banking77", "opacus", "chat", "resnet"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    parser.add_argument("--rounds", type=int, default=25, help="that are timed beside Opacus")
    parser.add_argument("--unsorted", action="store_true", help="Opacus takes texts as they come")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        changes = parse_overrides(given.set)
        if given.task == "opacus":
            return beside_opacus(given.folder, changes, Path(scratch), given.rounds, given.unsorted)
        if given.task == "chat":
            return chat(given.folder, changes, given.out or Path(scratch))
        name, runs = f"tuned-{given.task}", arms(given.task, given.folder)
        accuracy(name, runs, given.seeds, changes, given.out or Path(scratch))


if __name__ == "__main__":
    main()
