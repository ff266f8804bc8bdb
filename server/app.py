"""The Flower ServerApp. It runs the rounds itself, because `Strategy.start` cannot resume."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedpriv.errors import Diverged
from fedpriv.models.weights import shapes_of
from fedpriv.plan.statement import planned_traffic
from fedpriv.runtime.pool_grid import PoolGrid
from fedpriv.server.callbacks import Callback, asked_to_stop
from fedpriv.server.checkpoints import Line
from fedpriv.server.diagnostics import FailureWatch, read_health, tuning_figures
from fedpriv.server.memory.carrier import Chosen, StateCarrier
from fedpriv.server.session import OnRound, Session
from fedpriv.strategies.rounds import Cohorts, strategy_for
from fedpriv.trust.summing.subtotals import Subtotal

# A seeded run repeats bit for bit and protects nobody, so it need not commit every round.
_SEEDED_COMMIT_SECONDS = 1.0


def build_server_app(
    session: Session,
    cohorts: Cohorts,
    *,
    on_round: OnRound | None = None,
    callbacks: Sequence[Callback] = (),
    simulated: bool = False,
    chosen: Chosen | None = None,
) -> ServerApp:
    """An app that runs the session's remaining rounds. Call `finish` after it.

    With `chosen`, it also keeps the states of a simulation's clients.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        # The summary marks the end of training, also where a callback chose it.
        if session.folder.summary_file.exists():
            return
        with ExitStack() as stack:
            carrier = None
            if chosen:
                store = stack.enter_context(session.state.client_states(session.progress.round))
                carrier = StateCarrier(store, chosen)
            _train(grid, session, cohorts, on_round, callbacks, simulated, carrier)

    return app


def _train(
    grid: Grid,
    session: Session,
    cohorts: Cohorts,
    on_round: OnRound | None,
    callbacks: Sequence[Callback],
    simulated: bool,
    carrier: StateCarrier | None,
) -> None:
    plan, progress = session.plan, session.progress
    strategy = strategy_for(plan, session.key, cohorts, shapes_of(session.task.model))
    strategy.finished_round = progress.round
    strategy.optimizer.state, strategy.lost = progress.optimizer, progress.lost
    arrays = ArrayRecord({"weights": Array(progress.weights)})
    timeout = None if simulated else plan.config.training.round_timeout
    watch, seeded = FailureWatch(stops=plan.config.public), plan.config.noise_seed is not None
    committed = clock = time.perf_counter()

    for round in range(progress.round + 1, plan.rounds + 1):
        clip = plan.recipe.clip.announced(progress.optimizer)
        figures: Line = {} if clip is None else {"clip": clip}
        messages = strategy.configure_train(round, arrays, ConfigRecord(), grid)
        if carrier:
            carrier.load(messages)
        if isinstance(grid, PoolGrid) and grid.can_add:
            replies, total = grid.send_and_add(messages, Subtotal())
            arrays, counts = strategy.aggregate_total(round, total)
        else:
            replies = list(grid.send_and_receive(messages, timeout=timeout))
            arrays, counts = strategy.aggregate_train(round, replies)
        if carrier:
            carrier.unload(round, messages, replies)
        realised: Line = dict(counts)
        if simulated:
            nodes = read_health(replies)
            realised |= watch.check(round, nodes, realised["reports"])
            if seeded:
                figures |= tuning_figures(nodes, clip or plan.recipe.clip.bound)
        session.advance(round, arrays["weights"].numpy())
        if not np.isfinite(progress.weights).all():
            raise Diverged(f"the weights overflowed in round {round}. Lower training.learning_rate")
        last = round == plan.rounds
        due = last or round % plan.spending.every == 0
        metrics = figures | (session.test(last=last) if due else {})

        started, clock = clock, time.perf_counter()
        for name, value in {**realised, "training_seconds": clock - started}.items():
            progress.totals[name] = progress.totals.get(name, 0) + value
        progress.totals["seconds"] = clock - session.began
        line = _log(session, realised | {"seconds": float(f"{clock - started:.4g}")}, metrics)
        # Broadcasting a model releases it, so it is on disk before the next round begins.
        may_wait = seeded and clock - committed < _SEEDED_COMMIT_SECONDS
        if last or callbacks or not may_wait:
            session.state.commit(progress)
            committed = clock
        if on_round:
            on_round(line, plan.rounds)
        if asked_to_stop(callbacks, line):
            return


def _log(session: Session, realised: Line, metrics: Line) -> Line:
    plan, round = session.plan, session.progress.round
    spent = plan.spending.after(round)
    line: Line = {"round": round, "epsilon": spent and spent.epsilon}
    if plan.secret_schedule:
        reports, uplink_bytes = planned_traffic(plan)
        line |= {"reports": reports, "bytes": uplink_bytes, "seconds": None}
    else:
        line |= {name: value for name, value in realised.items() if name not in session.withheld}
    in_full = all(name in line for name in realised)
    line.setdefault("seconds", None)
    session.state.log(line | metrics, None if in_full else {"round": round, **realised})
    return line | metrics
