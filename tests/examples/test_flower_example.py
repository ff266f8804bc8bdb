import importlib
import math
import re
import shutil
import sys
import tomllib
import zipfile
from io import BytesIO

import pytest

import fedpriv
from fedpriv.clients.ledger import Ledger

NODES = 50


@pytest.fixture
def app_folder(examples, tmp_path, monkeypatch):
    """A copy of the example, as the working folder, from which Ray's workers import it too."""
    folder = shutil.copytree(examples / "flower", tmp_path / "app")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in [name for name in sys.modules if name.startswith("digits_app")]:
        del sys.modules[name]


def components(folder):
    """The two apps, found as `flwr run` finds them."""
    named = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    references = (named["components"][name].split(":") for name in ("serverapp", "clientapp"))
    return [getattr(importlib.import_module(module), name) for module, name in references]


def test_flower_accepts_the_project_and_bundles_it(app_folder):
    from flwr.cli.build import build_fab_from_disk
    from flwr.cli.config_utils import load_and_validate

    config, warnings = load_and_validate(app_folder / "pyproject.toml")
    assert not warnings
    # Flower would fetch that name from the package index, where anybody could take it.
    assert not any("fedpriv" in name for name in config["project"]["dependencies"])
    bundled = zipfile.ZipFile(BytesIO(build_fab_from_disk(app_folder))).namelist()
    assert {f"digits_app/{name}.py" for name in ("task", "client_app", "server_app")} < set(bundled)


def test_without_the_manuals_few_lines_it_is_a_plain_flower_app(app_folder, examples):
    diff = re.search(r"(?s)```diff\n(.*?)```", (examples.parent / "docs/flower.md").read_text())[1]
    assert len(re.findall(r"(?m)^[+-]", diff)) <= 10
    for hunk in diff.split("\n\n"):
        before, after = ("".join(re.findall(rf"(?m)^\{sign}(.*\n)", hunk + "\n")) for sign in "-+")
        (path,) = [path for path in app_folder.glob("digits_app/*.py") if after in path.read_text()]
        path.write_text(path.read_text().replace(after, before))
    assert not any("fedpriv" in path.read_text() for path in app_folder.glob("digits_app/*.py"))
    assert [type(app).__name__ for app in components(app_folder)] == ["ServerApp", "ClientApp"]


@pytest.mark.slow
def test_it_trains_in_flowers_own_simulation_and_only_reports_leave(app_folder, capsys):
    from flwr.serverapp import ServerApp

    (server_app, client_app), watched, replies = components(app_folder), ServerApp(), []

    @watched.main()
    def main(grid, context):
        send = grid.send_and_receive

        def recording(messages, timeout):
            replies.extend(received := list(send(messages, timeout=timeout)))
            return received

        grid.send_and_receive = recording
        server_app(grid, context)

    fedpriv.run_flower(watched, client_app, nodes=NODES, workers=1)

    size = math.ceil(fedpriv.make_compressor("sstq", dim=48, epsilon=8).bits / 8)
    assert len(replies) == NODES
    for reply in replies:
        assert list(reply.content) == ["fedpriv"]
        report = dict(reply.content["fedpriv"])
        assert set(report) == {"version", "round", "payload"} and len(report["payload"]) == size
    usage = Ledger.open(app_folder / "ledger.sqlite").usage()
    assert (usage.clients, usage.most.epsilon) == (NODES, 8)
    assert float(capsys.readouterr().out.split("accuracy ")[-1]) > 0.5  # chance is a third
