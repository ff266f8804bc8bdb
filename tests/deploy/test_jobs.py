"""Studies that train nothing, at nodes in this process."""

import collections
import csv

import numpy as np
import pytest

import fedpriv
from fedpriv.accounting.gaussian import gaussian_sigma
from fedpriv.clients.ledger import Ledger, history
from fedpriv.deploy.layout import Deployment
from fedpriv.deploy.owner.consent import change_policy
from fedpriv.deploy.party_data import read_schema
from fedpriv.errors import FedprivError, InputError

pytestmark = pytest.mark.slow

CONFIG = """
[data]
target = "ill"
client_column = "who"
[privacy]
epsilon = 8.0
honest_nodes = 2
"""
BOUNDS = '[bounds]\nage = [0, 100]\n[categories]\nward = ["east", "west"]\nill = ["no", "yes"]\n'
PEOPLE = 600


class Sites:
    """An operator without rows, and two owners."""

    def __init__(self, cli, serve, home):
        self.cli, self.serve, self.home, self.owners = cli, serve, home, {}
        self.config, self.rows = home / "plan.toml", {}
        self.config.write_text(CONFIG)
        (home / "ranges.toml").write_text(BOUNDS)
        self.declared = f"--set=data.bounds={home / 'ranges.toml'}"
        for seed, name in enumerate("ab"):
            rng = np.random.default_rng(seed)
            age, east = rng.normal(50 + 10 * seed, 10, PEOPLE).round(), rng.random(PEOPLE) < 0.3
            ill = (age - 55) / 8 + rng.logistic(size=PEOPLE) > 0
            self.rows[name] = age, east, ill
            lines = [
                f"{name}{n},{a:.0f},{'east' if e else 'west'},{'yes' if i else 'no'},x{n}\n"
                for n, (a, e, i) in enumerate(zip(age, east, ill, strict=True))
            ]
            (home / f"{name}.csv").write_text("who,age,ward,ill,secret\n" + "".join(lines))

    def deploy(self, *arguments):
        outcome = self.cli("deploy", *arguments)
        assert outcome.status == 0, outcome.err
        return outcome

    def begin(self, *options):
        path = self.home / "operator"
        self.deploy("init", self.config, "--out", path, *options)
        self.operator = Deployment.read(path)
        for name in self.rows:
            self.join(name, "--data", self.home / f"{name}.csv")
            self.deploy("admit", path, self.home / name / "request.json")
            self.owners[name] = Deployment.read(self.home / name)
        self.deploy("roster", path, "--out", self.home / "roster")
        for owner in self.owners.values():
            self.deploy("approve", owner.path, self.home / "roster")
        return self

    def join(self, name, *options):
        invitation = self.home / f"invitation-{len(list(self.home.iterdir()))}"
        self.deploy("invite", self.operator.path, name, "--out", invitation)
        self.deploy("join", invitation, "--out", self.home / name, *options)

    def next(self, *options, allow=True):
        self.deploy("next", self.operator.path, self.config, *options)
        for name, owner in self.owners.items():
            self.join(name)
            if allow:
                self.deploy("allow", owner.path, "--epsilon=100", "--delta=0.001")
        return self

    def run(self, **behaviour):
        return self.serve(self.operator, owners=self.owners.values(), **behaviour)

    def node(self, name):
        return self.owners[name].node(name)

    def spends(self, name):
        return history.by_study(Ledger.open(self.node(name).ledger))

    def column(self, place):
        return np.concatenate([own[place] for own in self.rows.values()])


@pytest.fixture
def sites(cli, serve, tmp_path):
    return Sites(cli, serve, tmp_path)


def test_a_whole_study_needs_no_rows_at_the_server_and_the_ledgers_say_what_it_cost(sites):
    found = sites.begin("--job=survey", "--use=age, ward").run()["surveyed"]
    assert found["categories"] == {"ward": ["east", "west"], "ill": ["no", "yes"]}
    assert found["scales"]["age"][0] == pytest.approx(sites.column(0).mean(), abs=2)

    stats = sites.next("--job=stats", "--by=ill").run()
    age, ward = stats["columns"]["age"], stats["columns"]["ward"]
    assert abs(age["mean"] - sites.column(0).mean()) < 4 * age["mean_error"] < 1
    assert abs(ward["counts"]["east"] - sites.column(1).sum()) < 4 * ward["count_error"] < 30
    assert [part["name"] for part in stats["privacy"]["parts"]] == ["stats"]

    slope = sites.next("--job=fit", "--use=age").run()["coefficients"]["age"]
    assert 0.08 < slope["low"] < slope["high"] < 0.17 and abs(slope["estimate"] - 1 / 8) < 0.03

    trained = sites.next("--set=data.test=0.25", "--set=training.rounds=10").run()
    tested = sites.next("--job=test").run()
    assert trained["clients"] + tested["clients"] == 2 * PEOPLE and 250 < tested["clients"] < 350
    assert tested["auc"] > 0.7 and tested["model_sha256"] == trained["model_sha256"]
    assert not any("may have trained" in text for text in tested["privacy"]["caveats"])

    calibration = sites.next("--job=calibrate").run()["calibration"]
    assert calibration["after"]["brier"] < calibration["before"]["brier"] + 0.03
    predictor, row = fedpriv.load(sites.operator.run), {"age": [70], "ward": ["east"]}
    raw = predictor.predict_proba(row, calibrated=False)
    assert predictor.predict_proba(row) == pytest.approx(raw @ calibration["map"], abs=1e-6)

    for name, owner in sites.owners.items():
        spends = sites.spends(name)
        jobs = [spend["job"] for spend in spends]
        assert jobs == ["survey", "stats", "fit", "train", "test", "calibrate"]
        assert spends[2]["columns"] == "age, ill" and spends[2]["study"] == "3-plan-fit"
        assert "calibrate" in sites.deploy("ledger", owner.path, "--out", sites.home / "s.csv").out
        totals = collections.Counter()
        for line in csv.DictReader((sites.home / "s.csv").read_text().splitlines()):
            totals[line["client"]] += float(line["epsilon"])
        # Each client has either trained, or tested and calibrated.
        assert {round(total, 1) for total in totals.values()} == {32, 40}
    assert not list(sites.operator.path.rglob("transcript.json"))


def test_a_job_surveys_what_nobody_has_declared_within_its_own_budget(sites):
    summary = sites.begin("--job=stats", "--use=age,ward").run()
    assert [part["name"] for part in summary["privacy"]["parts"]] == ["survey", "stats"]
    assert set(summary["columns"]) == {"age", "ward", "ill"}
    (spend,) = sites.spends("a")
    assert (spend["job"], spend["epsilon"]) == ("survey+stats", 8)
    assert spend["delta"] == pytest.approx(summary["privacy"]["delta"])
    budget = ("--epsilon=1", "--delta=1e-5")
    assert "--job calibrate" in sites.cli("calibrate", sites.operator.run, *budget).refusal()


def test_training_takes_its_columns_from_the_survey_whatever_was_surveyed_since(sites):
    sites.begin("--job=survey", "--use=age,ward").run()
    ages = sites.next("--job=fit", "--use=ill", "--set=data.target=age").run()
    assert "ward" not in ages["surveyed"]["categories"]
    (sites.home / "age.toml").write_text("[bounds]\nage = [0, 100]\n")
    options = ("--set=data.target=age", f"--set=data.bounds={sites.home / 'age.toml'}")
    sites.deploy("next", sites.operator.path, sites.config, *options)
    assert set(read_schema(sites.operator.server.schema).names) == {"age", "ward", "ill"}


def test_a_job_that_one_policy_does_not_allow_costs_nobody_anything(sites):
    sites.begin("--job=stats", sites.declared)
    allowing = sites.node("b").policy.read_text()
    for change, cause in (
        ({"jobs": ["train", "fit"]}, "'stats' in `jobs`"),
        ({"allowed_columns": ["Age", "ill"]}, "'ward' in `allowed_columns`"),
        ({"honest_nodes": 1}, "honest_nodes"),
        ({"epsilon": 7.9}, "cap"),
    ):
        change_policy(sites.node("b"), change)
        with pytest.raises(InputError, match=f"node b refuses it: .*{cause}"):
            sites.run()
        sites.node("b").policy.write_text(allowing)
    assert sites.spends("a") == sites.spends("b") == []
    assert sites.run()["privacy"]["epsilon"] == 8


def test_training_keeps_to_the_jobs_and_columns_of_a_policy(sites):
    sites.begin("--job=stats", "--use=age", sites.declared).next(sites.declared, allow=False)
    with pytest.raises(InputError, match="'train' in `jobs`"):
        sites.run()
    for name, owner in sites.owners.items():
        sites.deploy("allow", owner.path)
        change_policy(sites.node(name), {"allowed_columns": ["age", "ill"]})
    with pytest.raises(InputError, match="'ward' in `allowed_columns`"):
        sites.run()


def test_a_server_that_is_killed_asks_no_question_twice_and_pays_once(sites):
    sent = collections.defaultdict(list)

    def carry(name, round, reply):
        sent[name, round].append(reply.content["fedpriv"]["payload"])
        return reply

    sites.begin("--job=fit", sites.declared)
    with pytest.raises(KeyboardInterrupt):
        sites.run(carry=carry, kill_in=3)
    assert "--abandon" in sites.cli("deploy", "next", sites.operator.path, sites.config).refusal()
    assert sites.run(carry=carry) == sites.run()  # with every node started anew
    assert [len(sent["a", round]) for round in (2, 3, 4)] == [1, 2, 1]
    assert all(len(set(payloads)) == 1 for payloads in sent.values())
    assert [spend["epsilon"] for spend in sites.spends("a")] == [8]


def test_a_job_waits_for_a_node_that_is_away_and_can_be_given_up(sites):
    sites.begin("--job=stats", sites.declared, "--set=training.round_timeout=0.01")
    with pytest.raises(FedprivError, match="b is missing"):
        sites.run(online=lambda round: "ab" if round < 2 else "a")
    sites.deploy("remove", sites.operator.path, "b")
    with pytest.raises(InputError, match="b was removed"):
        sites.run()
    options = ("--job=fit", sites.declared, "--abandon")
    assert "2-plan-fit" in sites.deploy("next", sites.operator.path, sites.config, *options).out


SPARE = ("--set=privacy.spare_nodes=1", "--set=training.round_timeout=0.01")


def test_a_job_that_loses_a_spare_node_begins_again_with_what_is_left(sites):
    sites.begin("--job=stats", sites.declared, *SPARE)
    with pytest.raises(KeyboardInterrupt):
        sites.run(carry=lambda name, round, reply: None if name == "a" else reply, kill_in=2)
    summary = sites.run()  # node a is back, and stays out
    age, privacy = summary["columns"]["age"], summary["privacy"]
    assert abs(age["mean"] - sites.rows["b"][0].mean()) < 4 * age["mean_error"] < 2
    assert "Node a was lost" in " ".join(privacy["caveats"])
    sigmas = [gaussian_sigma(part["epsilon"], part["delta"]) for part in privacy["parts"]]
    assert len(sigmas) == 2 and privacy["epsilon"] == sites.spends("b")[0]["epsilon"] == 8
    assert sum(s**-2 for s in sigmas) == pytest.approx(gaussian_sigma(8, privacy["delta"]) ** -2)


def test_a_model_is_tested_at_the_nodes_that_its_training_has_left(sites):
    sites.begin(sites.declared, "--set=training.rounds=10", *SPARE)
    assert sites.run(online=lambda round: "ab" if round < 3 else "b")["lost_nodes"] == {"a": 3}
    tested = sites.next("--job=test", *SPARE).run(online=lambda _: "b")
    assert tested["clients"] == PEOPLE and tested["auc"] > 0.7
    assert [spend["job"] for spend in sites.spends("a")] == ["train"]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (["--job=stat"], "stats"),
        (["--job=stats"], "--use"),
        (["--job=stats", "--use=age,Who"], "client's id"),
        (["--job=fit", "--use=age", "--by=ward"], "--job stats"),
        (["--job=test"], "model.weights"),
        (["--use=age"], "--job survey"),
        ([], "--job survey"),
        (["--job=stats", "--use=age", "--set=privacy.trust=central"], "distributed"),
        (["--job=stats", "--use=age", "--set=privacy.delta=0.0"], "delta"),
    ],
)
def test_a_study_that_cannot_run_is_refused_with_its_remedy(sites, options, remedy):
    out = sites.home / "operator"
    assert remedy in sites.cli("deploy", "init", sites.config, "--out", out, *options).refusal()
    assert not out.exists()


def test_a_model_is_tested_at_sites_that_did_not_train_it(sites):
    keys = {
        "data.dataset": str(sites.home / "a.csv"),
        "data.bounds": str(sites.home / "ranges.toml"),
    }
    keys |= {"privacy.honest_nodes": None, "privacy.mechanism": "bisr", "training.rounds": 10}
    elsewhere = fedpriv.run(sites.config, keys, out=sites.home / "model", workers=0)
    tested = sites.begin("--job=test", f"--set=model.weights={elsewhere.folder}").run()
    assert tested["model_sha256"] == elsewhere.summary["model_sha256"]
    assert tested["clients"] == 2 * PEOPLE and tested["auc"] > 0.7
