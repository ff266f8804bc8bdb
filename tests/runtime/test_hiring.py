"""Features, testing and prediction give the same results on any number of workers."""

import operator

import numpy as np
import pytest

import fedpriv
from fedpriv import workforce
from fedpriv.runtime import hiring
from fedpriv.runtime.pool import Pool
from fedpriv.runtime.ray_launcher import Workers, ray_session
from fedpriv.server.launch import WORKER_IMPORTS
from fedpriv.workforce import Workforce, at_work, spread

CONFIG = {
    "seed": 0,
    "data": {"clients": 100, "nodes": 2, "public": True},
    "model": {"features": "torch:tanh", "name": "mlp"},
    "training": {"rounds": 2, "eval_every": 1, "clients_per_round": 50, "learning_rate": 0.5},
    "privacy": {"mechanism": "dp-sgd", "epsilon": 8.0},
}


@pytest.mark.slow
def test_two_workers_give_the_bits_of_none(tmp_path, monkeypatch, notices):
    rows, labels = np.random.default_rng(0).random((1200, 6), np.float32), np.arange(1200) % 3
    data, jobs, in_order = (
        ((rows[:200], labels[:200]), (rows[200:], labels[200:])),
        [],
        Pool.in_order,
    )

    def noted(pool, task, *job):
        jobs.append(task.args[0].__name__)
        return in_order(pool, task, *job)

    def results(workers):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-{workers}"))
        run = fedpriv.run(CONFIG, data=data, out=tmp_path / str(workers), workers=workers)
        predicted = fedpriv.load(run.folder, workers=workers).predict_proba(rows)
        return (
            run.summary["model_sha256"],
            [line["loss"] for line in run.history],
            predicted.tolist(),
        )

    monkeypatch.setattr(Pool, "in_order", noted)
    monkeypatch.setattr(hiring, "SENDING_SECONDS", 0)
    monkeypatch.setattr(hiring, "STARTING_SECONDS", 0)
    alone = results(0)
    assert not jobs
    with ray_session(2, None, Workers(imports=(*WORKER_IMPORTS, "fedpriv.runs.predictor"))):
        assert results(2) == alone
    assert set(jobs) == {"compute", "_chunk", "_scored"} and "cannot share" not in notices()


def divided(numbers, in_order, least_seconds=0.0, device="cpu"):
    with at_work(Workforce(device, in_order, least_seconds)):
        starts = range(len(numbers))
        return list(spread(operator.floordiv, 60, numbers.__getitem__, starts, device))


def failing_after_one(task, held, items):
    yield task(held, next(items))
    raise ImportError("no such module there")


def test_short_work_never_reaches_the_workers(notices):
    assert divided([1, 2, 3, 4], failing_after_one, 60.0) == [60, 30, 20, 15] and not notices()


def test_what_the_workers_cannot_do_is_done_here(notices):
    assert divided([1, 2, 3, 4, 5], failing_after_one) == [60, 30, 20, 15, 12]
    assert notices().count("no such module there") == 1


def test_an_error_that_the_data_causes_is_not_blamed_on_the_workers(notices):
    with pytest.raises(ZeroDivisionError):
        divided([1, 2, 3, 0, 5], Pool().in_order)
    assert not notices()


def test_this_process_goes_on_while_the_workers_start(monkeypatch):
    def in_order(task, held, items):
        sent.extend(items)
        return Pool().in_order(task, held, sent)

    monkeypatch.setattr(workforce, "_WORTH_GOING_ON", 0)
    sent, starting = [], iter([True, True, False])
    with at_work(Workforce("cpu", in_order, 0.0, starting.__next__)):
        assert list(spread(operator.mul, 2, int, range(7))) == [0, 2, 4, 6, 8, 10, 12]
    assert sent == [4, 5, 6]


def test_work_for_a_gpu_goes_to_the_workers_at_once():
    with pytest.raises(ImportError):
        divided([1, 2], failing_after_one, 60.0, "cuda")
