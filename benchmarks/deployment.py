"""A round of `digits-sstq` in containers, beside the same under release 0.1.0. It needs Docker.

Both run in one image, the release from this repository's history. They take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedpriv.cli.common import print_table
from fedpriv.deploy import docker
from fedpriv.deploy.layout import Deployment
from fedpriv.deploy.rendering import DEFAULT_IMAGE
from fedpriv.runs.folder import RunFolder

REPOSITORY = Path(__file__).parents[1]
RELEASE = "0dde397"
SERVICES = ("superlink", "server", "node-a", "node-b", "node-c")
WARM_UP_ROUNDS = 2


def round_seconds(source: Path, image: str, rounds: int, scratch: Path) -> list[float]:
    """The times of the preset's early rounds, with every service running the code in `source`."""

    def deploy(*arguments: object) -> None:
        script = "import sys; from fedpriv.cli.main import main; sys.exit(main())"
        command = [sys.executable, "-c", script, "deploy", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(source)}
        subprocess.run(command, cwd=source, env=environment, check=True, stdout=subprocess.DEVNULL)

    folder = Path(tempfile.mkdtemp(dir=scratch))
    code = {"volumes": [f"{source}:/code:ro"], "environment": {"PYTHONPATH": "/code"}}
    (scratch / "code.yml").write_text(json.dumps({"services": dict.fromkeys(SERVICES, code)}))
    deploy("init", "digits-sstq", "--out", folder, "--listen=127.0.0.1:19092")
    run, wanted = RunFolder(folder / "run"), WARM_UP_ROUNDS + rounds
    deadline = time.monotonic() + 300 + 30 * rounds
    try:
        deploy("up", folder, "--detach", "--image", image, "--override", scratch / "code.yml")
        while not run.metrics_file.exists() or len(run.read_metrics()) < wanted:
            if time.monotonic() > deadline:
                sys.exit(f"the run of {source} is stuck")
            time.sleep(1)
    finally:
        docker.compose(Deployment.read(folder), "down", "--timeout=0")
    return [line["seconds"] for line in run.read_metrics()[WARM_UP_ROUNDS:wanted]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="use this image, and build none")
    parser.add_argument("--base-image", default=os.environ.get("FEDPRIV_BASE_IMAGE"))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    docker.require()
    if options.image is None:
        docker.build(DEFAULT_IMAGE, options.base_image)
    image = options.image or DEFAULT_IMAGE
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "release").mkdir()
        archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", RELEASE])
        subprocess.run(["tar", "-x", "-C", scratch / "release"], input=archive, check=True)
        times: dict[Path, list[float]] = {scratch / "release": [], REPOSITORY.resolve(): []}
        for source in [*times] * options.turns:
            times[source] += round_seconds(source, image, options.rounds, scratch)
    before, now = map(statistics.median, times.values())
    size = subprocess.check_output(["docker", "image", "inspect", "--format={{.Size}}", image])
    rows = [("median round under 0.1.0, s", before), ("median round now, s", now)]
    print_table(None, [*rows, ("now ÷ then", now / before), ("image, GB", int(size) / 1e9)])


if __name__ == "__main__":
    main()
