"""An app names what it trains, and nothing else takes bits or noise."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fedpriv import InputError
from fedpriv.clients import PrivacyMod
from fedpriv.runtime.pool import Pool
from fedpriv.runtime.pool_grid import PoolGrid, server_identity
from fedpriv.strategies import CentralDP, LocalDP

NAMES = [("embed.weight", "head.weight"), "head.bias"]


class Model(nn.Module):
    """15 weights are trained, of 12 + 3 + 12 tied + 20 frozen + 16 of the norm + 5 of a buffer."""

    def __init__(self, pretrained=True):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(3, 4), nn.Linear(4, 4).requires_grad_(False)
        self.norm, self.head = nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 3)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.arange(5.0))
        self.norm.running_mean += pretrained


def start(strategy, model, ledger, returned=None):
    """One node adds 0.01 to every float that it gets, and returns all of them or those named."""
    app = ClientApp(mods=[PrivacyMod(1e6, delta=0.1, trust="central", ledger=ledger)])

    @app.train()
    def train(message, context):
        state = message.content["arrays"].to_torch_state_dict()
        assert state.keys() == model.state_dict().keys()
        moved = {k: v + 0.01 if v.is_floating_point() else v for k, v in state.items()}
        arrays = ArrayRecord({name: moved[name] for name in returned or moved})
        return Message(RecordDict({"arrays": arrays}), reply_to=message)

    with server_identity():
        return strategy.start(PoolGrid(Pool(), app, 1), ArrayRecord(model.state_dict()), 2)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("returned", [None, ["embed.weight", "head.bias"]])
def test_only_trained_weights_move_and_ties_hold(tmp_path, by_name, returned):
    model = Model()
    strategy = CentralDP(1e5, nodes=1, clip=0.1, trained=NAMES if by_name else model)
    result = start(strategy, model, tmp_path / "ledger", returned)
    assert result.train_metrics_clientapp[1]["bytes"] == 4 * 15
    after = result.arrays.to_torch_state_dict()
    assert list(after) == list(model.state_dict())
    assert torch.equal(after["embed.weight"], after["head.weight"])
    for name, before in model.state_dict().items():
        if name.startswith(("embed", "head")):
            np.testing.assert_allclose(after[name] - before, 0.02, atol=0.005)
        else:
            assert torch.equal(after[name], before)


def test_a_local_report_is_as_long_as_what_is_trained(tmp_path):
    model = Model()
    strategy = LocalDP(8, mechanism="privunit", nodes=1, trained=model)
    assert start(strategy, model, tmp_path / "ledger").train_metrics_clientapp[1]["bytes"] == 4 * 15


def test_fresh_statistics_are_found_by_the_layer_and_not_by_a_name():
    with pytest.raises(InputError, match="'norm' keeps running statistics"):
        LocalDP(1, trained=Model(pretrained=False))
    LocalDP(1, trained=nn.BatchNorm1d(4, track_running_stats=False))


@pytest.mark.parametrize(
    ("trained", "words"),
    [
        (None, "pass the model as trained="),
        (["head.bais"], "did you mean 'head.bias'"),
        (["head.bias", "head.bias"], "twice"),
        (["norm.num_batches_tracked"], "no floating-point"),
        (["norm.running_var"], "BatchNorm"),
        ([("head.bias", "table")], "they differ"),
        ([], "no floating-point weights"),
        (3, "a torch module, or a list"),
        (list(Model().parameters()), "a torch module, or a list"),
    ],
)
def test_mistakes_are_named(tmp_path, trained, words):
    with pytest.raises(InputError, match=words):
        start(LocalDP(1, nodes=1, trained=trained), Model(), tmp_path / "ledger")
