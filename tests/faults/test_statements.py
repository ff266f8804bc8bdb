"""What weakens a guarantee is said."""

import json

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.clients import PrivacyMod
from fedpriv.wire import Encoding, Request, Terms

from .layouts import server_identity
from .people import train

PUBLIC_COINS = """
import numpy as np

from fedpriv import make_compressor


class Compressor:
    def __init__(self, dim, epsilon, seed):
        self.real, self.seed = make_compressor("sstq", dim=dim, epsilon=epsilon), seed
        self.epsilon, self.bits, self.decode_sum = epsilon, self.real.bits, self.real.decode_sum

    def encode(self, x, rng):
        return self.real.encode(x, np.random.default_rng(self.seed))
"""


def caveats(folder, overrides):
    return " ".join(train(folder, "run", overrides).summary["privacy"]["caveats"])


@pytest.mark.parametrize(
    ("partition", "words"),
    [
        ("iid", "spreads a person's rows"),
        ("dirichlet", "spreads a person's rows"),
        ("dirichlet", "by everyone's labels"),
    ],
)
def test_a_partition_that_ignores_the_client_column_is_a_caveat(
    tmp_path, no_page, partition, words
):
    assert words in caveats(tmp_path, {"data.partition": partition, "data.clients": 100})


def test_a_delta_of_nine_tenths_gets_a_notice_and_a_caveat(tmp_path, no_page, notices):
    said = caveats(tmp_path, {"privacy.delta": 0.9})
    assert ["δ = 0.9" in text for text in (notices(), said)] == [True, True]


def test_the_audit_fails_coins_from_the_public_seed(cli, tmp_path, monkeypatch):
    (tmp_path / "public_coins.py").write_text(PUBLIC_COINS)
    monkeypatch.chdir(tmp_path)
    sizes = ("--epsilon", 1, "--dim", 4, "--trials", 10_000)
    outcome = cli("audit", "--compressor", "public_coins:Compressor", *sizes, "--json")
    assert (json.loads(outcome.out)["passed"], outcome.status) == (False, 1)
    assert "knows its public seed" in outcome.err


def report_of_a_new_mod(ledger, round):
    app = ClientApp(mods=[PrivacyMod(9.0, ledger=ledger)])
    arrays = ArrayRecord({"w": Array(np.zeros(4, np.float32))})
    app.train()(lambda message, _: Message(RecordDict({"arrays": arrays}), reply_to=message))
    terms = Terms(
        run="r", encoding=Encoding(trust="local", mechanism="sstq", clip=1.0, epsilon=1.0)
    )
    request = ConfigRecord(Request(terms, round, np.array([0])).to_record())
    with server_identity():
        message = Message(RecordDict({"arrays": arrays, "fedpriv": request}), 5, "train")
        return app(message, Context(1, 5, {}, RecordDict(), {})).content["fedpriv"]["payload"]


def test_a_relative_ledger_works_and_each_fresh_start_is_told(tmp_path, monkeypatch, notices):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        for round in (1, 2):
            report_of_a_new_mod("spent.sqlite", round)
        path = tmp_path / name / "spent.sqlite"
        assert f"the ledger is {path}. Its path is relative" in notices()
        assert notices().count(f"created the ledger {path},") == 1
