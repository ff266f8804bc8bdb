"""A simulation shows what its nodes tell their owners, and their replies stay as they were."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import fedpriv
from fedpriv.clients import PrivacyMod
from fedpriv.runtime.pool import Pool
from fedpriv.runtime.pool_grid import PoolGrid, server_identity
from fedpriv.runtime.relay import relayed
from fedpriv.strategies import LocalDP


def apps(ledger, fails):
    server_app, client_app = ServerApp(), ClientApp(mods=[PrivacyMod(100, ledger=ledger)])

    @client_app.train()
    def my_training(message, context):
        if fails(message.content["config"]["server-round"]):
            raise KeyError("a typo")
        return Message(RecordDict({"arrays": message.content["arrays"]}), reply_to=message)

    @server_app.main()
    def main(grid, context):
        weights = ArrayRecord({"w": Array(np.zeros(2, np.float32))})
        result = LocalDP(8, nodes=1).start(grid, weights, 3)
        assert [line["reports"] for line in result.train_metrics_clientapp.values()] == [1, 1, 1]

    return server_app, client_app


@pytest.mark.slow
def test_run_flower_shows_the_exception_and_fails_if_nobody_trains(tmp_path, notices):
    with pytest.raises(fedpriv.FedprivError, match="KeyError: 'a typo'"):
        fedpriv.run_flower(*apps(tmp_path / "ledger", lambda round: True), nodes=1, workers=1)
    assert notices().count("in my_training") == 1 and "created the ledger" in notices()


def test_some_failures_are_counted_and_the_run_goes_on(tmp_path, notices):
    server_app, client_app = apps(tmp_path / "ledger", lambda round: round == 2)
    with relayed(client_app) as app, server_identity() as context:
        server_app(PoolGrid(Pool(), app, 1), context)
    assert "training failed 1 of 3 times" in notices()
