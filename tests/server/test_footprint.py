"""A simulation that cannot fit is refused before it takes the memory, and names what to change."""

import numpy as np
import pytest
from torch import nn

import fedpriv
from fedpriv import machine_memory
from fedpriv.data import store
from fedpriv.errors import InputError
from fedpriv.machine_memory import Room
from fedpriv.server import footprint
from fedpriv.server.footprint import Need, workers_that_fit

MEDIAN = {"privacy.mechanism": "none", "privacy.epsilon": None, "training.aggregate": "median"}
MANY = {"data.partition": "resample", "data.clients": 10**9}
WIDE = {"model.name": "mlp", "model.options": {"hidden": 10**4}}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """`container(groups, limits)` writes the kernel's files, for a process that is empty."""

    def write(groups="0::/", limits=None):
        (tmp_path / "cgroup").write_text(groups)
        for name, limit in (limits or {"memory.max": 10**8}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{limit}\n")
        monkeypatch.setattr(machine_memory, "_OWN", tmp_path)
        monkeypatch.setattr(machine_memory, "_GROUPS", tmp_path)

    return write


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 500}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 500, "b/memory.max": 1}),
        ("2:cpu:/\n4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 500}),
    ],
)
def test_a_containers_limit_is_found(container, groups, limits):
    container(groups, limits)
    assert machine_memory.room() == (500, 500)


@pytest.mark.parametrize(
    ("keys", "setting"),
    [
        ({"model.name": "vgg", "model.options": {"width": 10**5}}, r"\[model.options\]"),
        (WIDE | {"privacy.mechanism": "bisr", "training.rounds": 20, "privacy.bands": 20}, "bands"),
        (WIDE | MEDIAN | {"data.nodes": 100}, "data.nodes"),
        (WIDE | {"privacy.mechanism": "privunit", "data.nodes": 1}, "clients_per_round"),
        (WIDE | {"training.batch_size": 4096}, "batch_size"),
        (MANY | {"training.clients_per_round": 10**8}, "clients_per_round"),
    ],
)
def test_the_refusal_names_the_setting(container, small, tmp_path, keys, setting):
    container()
    with pytest.raises(InputError, match=f"GB of memory.*{setting}"):
        fedpriv.run(small(keys).as_dict(), out=tmp_path / "run", workers=0)
    assert not (tmp_path / "run").exists()


def test_a_run_that_fits_is_not_refused(container, small, tmp_path):
    container()
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    config = small({"training.batch_size": 4096, "training.clients_per_round": 1}).as_dict()
    assert fedpriv.run(config, model=model, out=tmp_path / "run", workers=0).summary["rounds"] == 4


def test_examples_that_are_to_be_held_must_fit(container):
    container()
    with pytest.raises(InputError, match=r"Lower data\.memory_mb"):
        store.collect(iter([np.zeros(1)]), 10**9, memory_mb=1e6)


def test_only_workers_that_the_user_left_open_are_lowered(monkeypatch):
    monkeypatch.setattr(footprint, "room", lambda: Room(6e9, 1.5e9))
    monkeypatch.setattr(footprint, "usable_cores", lambda: 16)
    needs = [Need(10**9, "sums", "Shrink it"), Need(10**9, "copies", "Shrink it", True)]
    assert [workers_that_fit(needs, *asked) for asked in ((4, 64), (None, 3), (None, 64))] == [
        4,
        None,
        2,
    ]
    with pytest.raises(InputError, match="--workers to 4 or fewer"):
        workers_that_fit(needs, 8, 64)
    with pytest.raises(InputError, match="Shrink it"):  # one process would pass its own limit
        workers_that_fit(needs, 0, 64)
