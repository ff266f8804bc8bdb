"""The adapter around Flower's SuperNode, against the pinned version's own code."""

import signal
from unittest import mock

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.run import RunNotRunningException

from fedpriv.deploy.containers import supernode
from fedpriv.runtime.pool_grid import server_identity


def test_the_pinned_supernode_still_has_what_is_patched():
    for module, name, _ in supernode.PATCHES:
        assert name in vars(module)


@pytest.mark.parametrize("error", [RunNotRunningException, ConnectionError])
@pytest.mark.parametrize("step", ["idle", "whole", "pull_object", "confirm_message_received"])
def test_it_signs_off_exactly_when_a_pull_breaks_off(step, error, monkeypatch):
    with server_identity():
        message = Message(RecordDict({"r": ConfigRecord({"a": 1})}), 10, "train")
    steps = ("state", "object_store", "get_run", "get_fab", "pull_object")
    parts = {name: mock.Mock() for name in (*steps, "confirm_message_received")}
    parts["object_store"].preregister.return_value = ["object"]
    if step in parts:
        parts[step].side_effect = error
    raised = []
    monkeypatch.setattr(signal, "raise_signal", raised.append)

    run_id = supernode.pull_or_leave(
        receive=lambda: None if step == "idle" else (message, get_object_tree(message)),
        node_config={},
        trusted_entities=None,
        **parts,
    )
    assert raised == ([signal.SIGTERM] if step in parts else [])
    assert run_id == (message.metadata.run_id if step == "whole" else None)
