"""Nodes' answers to a server that picks every number."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from fedpriv.accounting.gaussian import gaussian_sigma
from fedpriv.analyses.survey.kinds import Kinds
from fedpriv.analyses.survey.spread import EvenBins
from fedpriv.clients.answering import QuestionedNode
from fedpriv.clients.budget import Spend
from fedpriv.clients.holdings import TableHoldings
from fedpriv.clients.ledger import Ledger, history
from fedpriv.clients.policy import Policy, read_policy
from fedpriv.data.clients.partitions import natural
from fedpriv.data.tables.formats.keyed import table_of_columns
from fedpriv.data.tables.reading import Reading
from fedpriv.errors import FedprivError, Refusal
from fedpriv.numerics.randomness import Key
from fedpriv.trust.node_answers import NodeAnswers, Shape
from fedpriv.trust.summing.secure_sum import simulated_peers
from fedpriv.wire.jobs import PARTS, JobTerms, Posed, Questionnaire

PEOPLE, NO_WEIGHTS = 200, np.empty(0, np.float32)
POLICY = Policy(
    format=1,
    trust="distributed",
    honest_nodes=3,
    spare_nodes=1,
    epsilon=2.0,
    delta=1e-4,
    client_column="who",
    jobs=["survey", "stats"],
    allowed_columns=["x", "word"],
    mechanisms=[],
    models=[],
)
TERMS = JobTerms(
    run="r",
    jobs=("survey",),
    columns=("x", "word"),
    trust="distributed",
    nodes=3,
    honest_nodes=3,
    clients=3 * PEOPLE,
    epsilon=1.0,
    delta=1e-5,
    threshold_delta=1e-6,
)
BINS = EvenBins(column="x", clients=1, low=0, high=1024, bins=1024)
RELEASED = Path(__file__).parents[1] / "released/0.2.0/owner-secure/nodes"


@pytest.fixture
def nodes(tmp_path):
    """Every x is 0. One person has a word of their own."""
    cells = {"x": ["0"] * PEOPLE, "word": ["common"] * (PEOPLE - 1) + ["rare"], "y": [1] * PEOPLE}
    table = table_of_columns("rows", cells, Reading(on_node=True))
    holdings = TableHoldings(table, natural(np.arange(PEOPLE))[0], list(map(str, range(PEOPLE))))
    return [
        QuestionedNode(holdings, POLICY, Ledger.create(tmp_path / f"{place}.sqlite"), peers)
        for place, peers in enumerate(simulated_peers(Key.from_seed(0), 3))
    ]


def request(*questions, start=0, parts=PARTS // 4, **changes):
    posed = (
        Posed(kind=type(q).__name__, fields=q.model_dump_json(), parts=parts) for q in questions
    )
    return Questionnaire(terms=TERMS.model_copy(update=changes), start=start, questions=(*posed,))


def totals(sent, payloads, length=BINS.length):
    shapes = [Shape(length, posed.share, False) for posed in sent.questions]
    return NodeAnswers(sent.terms).totals(shapes, payloads)


@pytest.mark.parametrize(
    ("changes", "times"),
    [({}, 1), ({"honest_nodes": 1}, 3), ({"honest_nodes": 1, "trust": "local"}, 6)],
)
def test_the_total_has_the_noise_that_the_ledger_was_charged_for(nodes, changes, times):
    sent = request(BINS, BINS, BINS, BINS, **changes)
    answers = totals(sent, [node.answer(sent, NO_WEIGHTS) for node in nodes])
    wanted = gaussian_sigma(1, 1e-5) * math.sqrt(4 * times)
    noise = np.array([answer.totals[1:] for answer in answers])
    assert noise.std() == pytest.approx(wanted, rel=0.04) == answers[0].deviation
    assert abs(np.corrcoef(noise)[0, 1]) < 0.12
    assert abs(answers[0].totals[0] - 3 * PEOPLE) < 4 * wanted
    assert nodes[0].ledger.spent("7") == Spend(1.0, 1e-5 + 1e-6)


def test_a_total_opens_only_if_all_were_asked_the_same_with_the_same_noise(nodes):
    sent, quiet = request(BINS, BINS), request(BINS, parts=PARTS // 2)
    payloads = [
        node.answer(one, NO_WEIGHTS) for node, one in zip(nodes, (sent, quiet, quiet), strict=True)
    ]
    words = [np.frombuffer(payload[:4096], "<u4") for payload in payloads]
    again = np.frombuffer(payloads[0][4096:8192], "<u4")
    for seen in (words[0], words[0] - again, words[1] + words[2], words[0] + words[1] + words[2]):
        assert seen.astype(np.int32).std() == pytest.approx(2**32 / 12**0.5, rel=0.1)
    with pytest.raises(FedprivError, match="do not cancel"):
        totals(quiet, payloads[1:])


def test_with_a_spare_any_two_nodes_add_all_the_noise_and_no_list_opens_less(nodes):
    def among(members, start=0):
        sent = request(BINS, BINS, start=start, spare_nodes=1)
        return sent.model_copy(update={"members": members})

    for members, cause in [(None, "must list"), ((0,), "at least 2"), ((0, 0), "at least 2")]:
        with pytest.raises(Refusal, match=cause):
            nodes[0].answer(among(members), NO_WEIGHTS)
    assert nodes[0].ledger.usage().clients == 0

    sent = among((0, 2))
    answers = totals(sent, [nodes[place].answer(sent, NO_WEIGHTS) for place in (0, 2)])
    noise, wanted = np.array([one.totals[1:] for one in answers]), 2 * gaussian_sigma(1, 1e-5)
    assert noise.std() == pytest.approx(wanted, rel=0.05) == answers[0].deviation
    for again, cause in [(among((0, 1)), "answered before"), (among((0, 1), sent.end), "shrink")]:
        with pytest.raises(Refusal, match=cause):
            nodes[0].answer(again, NO_WEIGHTS)


def test_no_part_of_the_budget_is_answered_twice(nodes):
    node, first = nodes[0], request(BINS, parts=PARTS // 2)
    assert node.answer(first, NO_WEIGHTS) == node.answer(first, NO_WEIGHTS)
    other = BINS.model_copy(update={"high": 2.0})
    for sent, cause in (
        (request(other, parts=PARTS // 2), "answered before"),
        (request(BINS, start=PARTS // 2 - 1), "answered before"),
        (request(BINS, start=PARTS // 2, parts=PARTS // 2 + 1), "more than their budget"),
        (request(BINS, start=PARTS // 2, epsilon=0.5), "terms"),
        (request(BINS, run="another", epsilon=1.1), "cap"),
    ):
        with pytest.raises(Refusal, match=cause):
            node.answer(sent, NO_WEIGHTS)
    node.answer(request(BINS, start=PARTS // 2, parts=PARTS // 2), NO_WEIGHTS)
    with pytest.raises(Refusal, match="answered before"):
        node.answer(first, NO_WEIGHTS)
    assert node.ledger.usage().most.epsilon == 1


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (request(BINS, jobs=("fit",)), "`jobs`"),
        (request(BINS, jobs=("stats",)), "none of this job's"),
        (request(BINS, columns=("x", "y")), "`allowed_columns`"),
        (request(BINS.model_copy(update={"column": "y"})), "does not name"),
        (request(BINS.model_copy(update={"high": 1e101})), "bad or missing"),
        (request(BINS, trust="local"), "all of the noise"),
        (request(BINS, trust="central", honest_nodes=1), "not agreed"),
        (request(BINS, nodes=4), "roster"),
        (request(BINS, clients=2**32 - 1), "too small for the grid"),
    ],
)
def test_what_the_owner_has_not_allowed_is_refused_before_anybody_pays(nodes, sent, cause):
    with pytest.raises(Refusal, match=cause):
        nodes[0].answer(sent, NO_WEIGHTS)
    assert not nodes[0].ledger.usage().clients


def test_a_node_names_only_texts_that_many_of_its_own_clients_share(nodes):
    kinds = Kinds(column="word", clients=1)
    sent = request(kinds)
    payloads = [node.answer(sent, NO_WEIGHTS) for node in nodes]
    assert not any(b"rare" in payload for payload in payloads)
    assert totals(sent, payloads, kinds.length)[0].named == {"common": pytest.approx(597, abs=50)}
    silent = nodes[0].answer(request(kinds, run="other", threshold_delta=0.0), NO_WEIGHTS)
    assert json.loads(silent[4 * kinds.length :]) == [[]]


def test_a_node_adds_all_of_the_noise_to_its_count_of_a_text():
    texts = Counter({str(number): 1000 for number in range(1500)})
    named = NodeAnswers(TERMS).named(texts, Shape(1, 0.25, False), np.random.default_rng(0))
    assert len(named) == len(texts)
    wanted = gaussian_sigma(1, 1e-5) / math.sqrt(0.25)
    assert np.std([count for _, count in named]) == pytest.approx(wanted, rel=0.06)


def test_a_client_whose_row_makes_a_question_fail_counts_as_zero(nodes, monkeypatch):
    vectors = EvenBins.vectors

    def fragile(question, rows):
        if "rare" in rows.table.column("word").cells(slice(None)):
            raise ValueError("rare")
        return vectors(question, rows)

    monkeypatch.setattr(EvenBins, "vectors", fragile)
    policy = POLICY.model_copy(update={"epsilon": 1e3})
    sent = request(BINS, parts=PARTS, honest_nodes=1, nodes=1, epsilon=1e3)
    payload = QuestionedNode(nodes[0].holdings, policy, nodes[0].ledger).answer(sent, NO_WEIGHTS)
    assert totals(sent, [payload])[0].totals[0] == pytest.approx(PEOPLE - 1, abs=0.2)


def test_a_released_policy_allows_training_alone_and_its_ledger_carries_on(nodes, tmp_path):
    (home,) = shutil.copytree(RELEASED, tmp_path / "old").iterdir()
    with pytest.raises(Refusal, match="`jobs`"):
        read_policy(home / "policy.toml").check_job(TERMS)
    ledger = Ledger.open(home / "state/ledger.sqlite")
    content, before, identity = (
        ledger.path.read_bytes(),
        history.by_study(ledger),
        ledger.identity(),
    )
    assert [study["job"] for study in before] == ["train"] and ledger.path.read_bytes() == content
    node = QuestionedNode(nodes[0].holdings, POLICY.model_copy(update={"epsilon": 99.0}), ledger)
    node.answer(request(BINS, honest_nodes=1), NO_WEIGHTS)
    *kept, new = history.by_study(Ledger.open(ledger.path))
    assert (kept, new["job"], ledger.identity()) == (before, "survey", identity)
