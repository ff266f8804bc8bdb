"""A reply of 20 MB, from a node whose link needs 90 s for it."""

import json
import re
import time

MODEL = """
from torch import nn


def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 67_000), nn.ReLU(), nn.Linear(67_000, 10))
"""
CONFIG = """
[data]
clients = 4
examples_per_client = 1
[model]
name = "wide:model"
[training]
rounds = 1
clients_per_round = 4
round_timeout = 60
[privacy]
mechanism = "none"
"""
BYTES_A_SECOND = 20e6 / 90


def test_a_large_reply_arrives_though_it_outlasts_every_time_out(deploy, tmp_path):
    (tmp_path / "wide.py").write_text(MODEL)
    (tmp_path / "wide.toml").write_text(CONFIG)
    stack = deploy(tmp_path / "wide.toml", "--nodes=a")
    # The proxy has no room for the reply, and the server waits until the link is slow.
    changes = {"proxy": {"tmpfs": ["/tmp/body:mode=1777,size=64k"]}, "server": {"command": "true"}}
    (tmp_path / "held.yml").write_text(json.dumps({"services": changes}))
    stack.command("up", "--detach", "--override", tmp_path / "held.yml")
    inside = ("--cap-add=NET_ADMIN", "--user=0", f"--net=container:{stack.container('node-a').id}")
    limit = f"qdisc add dev eth0 root tbf rate {BYTES_A_SECOND:.0f}bps burst 32kb latency 400ms"
    stack.run("docker", "run", "--rm", *inside, stack.image, "tc", *limit.split())

    del changes["server"]
    (tmp_path / "free.yml").write_text(json.dumps({"services": changes}))
    began = time.monotonic()
    summary = stack.json("up", "--override", tmp_path / "free.yml")
    assert summary["reports"] == 4 and summary["uplink_bytes"] > 20e6
    assert 90 < summary["training_seconds"] < time.monotonic() - began
    assert "asked again" not in stack.log("server") and "temporary file" not in stack.log("proxy")
    sizes = [int(size) for size in re.findall(r"push-object 200 in=(\d+)", stack.log("proxy"))]
    assert max(sizes) < 2**20 and sum(sizes) < 21e6
