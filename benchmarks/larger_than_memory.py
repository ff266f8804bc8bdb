"""An image set twice the size of a memory cap trains under that cap, from a folder and from torch.

The cap is RLIMIT_DATA. Told to hold the set in memory, the same run must fail, or the cap is idle.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from fedpriv.cli.common import print_table
from fedpriv.runtime.ray_launcher import ONE_THREAD

SIDE = 224
IMAGE_BYTES = 3 * SIDE**2
CASES = {
    "Class folders": ("folder", {}),
    "torchvision's ImageFolder": ("torch", {}),
    "Class folders, held in memory": ("folder", {"memory_mb": 1e9}),
}


def write_images(folder: Path, count: int) -> None:
    """Uncompressed noise, a little brighter in its class's channel."""
    rng = np.random.default_rng(0)
    for number in range(count):
        pixels = np.frombuffer(rng.bytes(IMAGE_BYTES), np.uint8).reshape(SIDE, SIDE, 3) // 2
        pixels[..., number % 3] += 8
        path = folder / f"class-{number % 3}" / f"{number}.ppm"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def train(folder: str, out: str, source: str, keys: dict) -> None:
    import fedpriv

    given, data = None, {"test": 0.05, "image_size": SIDE, **keys}
    if source == "torch":
        from torchvision.datasets import ImageFolder

        given = ImageFolder(folder)
    else:
        data["dataset"] = folder
    config = {
        "seed": 0,
        "data": data,
        "training": {"rounds": 25, "clients_per_round": 500, "learning_rate": 0.02},
        "privacy": {"mechanism": "bisr", "epsilon": 9.0, "bands": 4},
    }
    print(fedpriv.run(config, data=given, out=out, workers=0).summary["accuracy"])


def under_cap(cap: int, scratch: Path, place: int, source: str, keys: dict) -> list[str]:
    arguments = [str(scratch / "images"), str(scratch / f"run-{place}"), source, keys]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, __file__, "--train", json.dumps(arguments)],
            env=os.environ | ONE_THREAD | {"XDG_CACHE_HOME": str(scratch)},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
            stdout=log,
            stderr=log,
        )
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        last = log.read().splitlines()[-1]
    outcome = f"fails: {last[:90]}" if status else f"trains, to {float(last):.1%}"
    return [outcome, f"{usage.ru_maxrss * 1024 / 1e6:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap-mb", type=int, default=1500)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(*json.loads(options.train))
        return
    cap = options.cap_mb * 10**6
    count = -(-2 * cap // IMAGE_BYTES)
    print(f"{count:,} images, {count * IMAGE_BYTES / 1e6:,.0f} MB; cap {options.cap_mb:,} MB")
    with tempfile.TemporaryDirectory() as scratch:
        write_images(Path(scratch, "images"), count)
        rows = [
            [name, *under_cap(cap, Path(scratch), place, *case)]
            for place, (name, case) in enumerate(CASES.items())
        ]
    print_table(["Source", "Outcome", "Peak resident MB"], rows)


if __name__ == "__main__":
    main()
