"""The Flower ServerApp. It runs the rounds itself, because `Strategy.start` cannot resume."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message
from flwr.serverapp import Grid, ServerApp

from fedpriv.errors import Diverged, FedprivError
from fedpriv.learning.learner import NOT_FINITE
from fedpriv.plan.statement import planned_traffic
from fedpriv.server.callbacks import Callback, asked_to_stop
from fedpriv.server.checkpoints import Line
from fedpriv.server.session import OnRound, Session
from fedpriv.strategies.rounds import Cohorts, strategy_for
from fedpriv.wire import DIAGNOSTICS_KEY

# A seeded run repeats bit for bit and protects nobody, so it need not commit every round.
_SEEDED_COMMIT_SECONDS = 1.0
_FEWEST_TO_JUDGE = 20


def build_server_app(
    session: Session,
    cohorts: Cohorts,
    *,
    on_round: OnRound | None = None,
    callbacks: Sequence[Callback] = (),
    simulated: bool = False,
) -> ServerApp:
    """An app that runs the session's remaining rounds. Call `finish` after it."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        # The summary marks the end of training, also where a callback chose it.
        if not session.folder.summary_file.exists():
            _train(grid, session, cohorts, on_round, callbacks, simulated)

    return app


def _train(
    grid: Grid,
    session: Session,
    cohorts: Cohorts,
    on_round: OnRound | None,
    callbacks: Sequence[Callback],
    simulated: bool,
) -> None:
    plan, progress = session.plan, session.progress
    strategy = strategy_for(plan, session.key, cohorts)
    strategy.finished_round = progress.round
    strategy.optimizer.state = progress.optimizer
    arrays = ArrayRecord({"weights": Array(progress.weights)})
    timeout = None if simulated else plan.config.training.round_timeout
    watch = _FailureWatch()
    committed = clock = time.perf_counter()

    for round in range(progress.round + 1, plan.rounds + 1):
        messages = strategy.configure_train(round, arrays, ConfigRecord(), grid)
        replies = list(grid.send_and_receive(messages, timeout=timeout))
        arrays, counts = strategy.aggregate_train(round, replies)
        realised: Line = dict(counts)
        if simulated:
            realised |= watch.check(round, replies, realised["reports"])
        progress.round, progress.weights = round, arrays["weights"].numpy()
        if not np.isfinite(progress.weights).all():
            raise Diverged(f"the weights overflowed in round {round}. Lower training.learning_rate")
        due = round % (plan.config.training.eval_every or 1) == 0 or round == plan.rounds
        metrics = session.evaluate(session.task.test) if due else {}

        started, clock = clock, time.perf_counter()
        for name, value in {**realised, "training_seconds": clock - started}.items():
            progress.totals[name] = progress.totals.get(name, 0) + value
        progress.totals["seconds"] = clock - session.began
        line = _log(session, realised | {"seconds": float(f"{clock - started:.4g}")}, metrics)
        # Broadcasting a model releases it, so it is on disk before the next round begins.
        may_wait = plan.config.seed is not None and clock - committed < _SEEDED_COMMIT_SECONDS
        if round == plan.rounds or callbacks or not may_wait:
            session.state.commit(progress)
            committed = clock
        if on_round:
            on_round(line, plan.rounds)
        if asked_to_stop(callbacks, line):
            return


def _log(session: Session, realised: Line, metrics: Line) -> Line:
    plan, round = session.plan, session.progress.round
    line: Line = {"round": round, "epsilon": plan.privacy.epsilon_after(round)}
    if plan.secret_schedule:
        reports, uplink_bytes = planned_traffic(plan)
        line |= {"reports": reports, "bytes": uplink_bytes, "seconds": None}
    else:
        line |= {name: value for name, value in realised.items() if name not in session.withheld}
    in_full = all(name in line for name in realised)
    session.state.log(line | metrics, None if in_full else {"round": round, **realised})
    return line | metrics


class _FailureWatch:
    """Stops a simulation in which most clients fail, judging by enough of them at a time."""

    def __init__(self) -> None:
        self._seen = 0
        self._causes: Counter[str] = Counter()

    def check(self, round: int, replies: list[Message], reports: int) -> dict[str, int]:
        counts = {"failed": 0, "zero": 0}
        for reply in replies:
            if reply.has_error():
                raise FedprivError(f"a simulated node failed: {reply.error.reason}")
            health: Line = dict(reply.content.get(DIAGNOSTICS_KEY, {}))
            counts = {name: count + health.get(name, 0) for name, count in counts.items()}
            self._causes[health.get("cause", "")] += health.get("failed", 0)
        self._seen += reports
        if self._seen >= _FEWEST_TO_JUDGE:
            if 2 * self._causes.total() > self._seen:
                raise self._failure(round)
            self._seen, self._causes = 0, Counter()
        return counts

    def _failure(self, round: int) -> FedprivError:
        ((cause, _),) = self._causes.most_common(1)
        text = f"{self._causes.total()} of {self._seen} clients failed in round {round}: {cause}"
        if cause == NOT_FINITE:
            return Diverged(f"{text}. Lower the learning rates, or look for NaN in the data")
        return FedprivError(f"{text}. Check the model and the data")
