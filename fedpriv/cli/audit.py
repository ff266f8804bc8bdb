"""`fedpriv audit`."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from fedpriv.cli.common import Json, print_json, print_table
from fedpriv.cli.compressors import ConfigSource, Delta, Options, Seed, parse_options
from fedpriv.errors import FedprivError, notice


def command(
    compressor: Annotated[str, typer.Option(help="A shipped one, or module:Class.")],
    epsilon: Annotated[float, typer.Option(help="The ε per report to make it with, and check.")],
    delta: Delta = None,
    dim: Annotated[int, typer.Option(help="Few dimensions give the tightest bound.")] = 16,
    options: Options = None,
    config: ConfigSource = None,
    trials: Annotated[int, typer.Option(help="Reports of each input in the last test.")] = 50_000,
    confidence: Annotated[float, typer.Option(help="Of the lower bound.")] = 0.999,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Check a compressor's ε. The exit status is 1 if it is refuted."""
    from fedpriv.compressors.report_plan import plan_reports
    from fedpriv.experiments.audit.compressor import audit
    from fedpriv.experiments.compare.cases import delta_for, with_options

    chosen = with_options([compressor], parse_options(options), config)[compressor]
    plan = plan_reports(
        compressor,
        dim=dim,
        reports_per_client=1,
        epsilon_per_report=epsilon,
        delta=delta_for(compressor, delta),
        options=chosen,
    )
    build = partial(plan.compressor, seed)
    found = audit(build(), trials=trials, confidence=confidence, seed=seed, rebuild=build)
    if found.epsilon_ceiling <= found.epsilon_claimed:
        notice(
            f"{trials:,} trials can show no ε above {found.epsilon_ceiling:.3g}, so they cannot "
            "refute this claim. Raise --trials, or audit at a smaller ε"
        )
    if not found.rows_independent:
        notice(
            "one row changes other rows' reports, which this audit does not measure. Encode each "
            "row by itself, and draw the same random numbers whatever the rows hold"
        )
    if as_json:
        print_json({"compressor": compressor, "dim": dim, "options": plan.options, **asdict(found)})
    else:
        exact = found.epsilon_exact
        lower = f"{found.epsilon_lower_bound:.3f}, with {100 * confidence:.10g}% confidence"
        rows = [
            ("compressor", f"{compressor}: d = {dim:,}, {plan.bits:,} bits"),
            ("claimed ε per report", f"{found.epsilon_claimed:g}, at δ = {found.delta:g}"),
            ("exact ε, from its weights", None if exact is None else f"{exact:.9g}"),
            ("lower bound on ε", lower),
            ("strongest test", f"{found.test}, on {found.inputs}"),
            ("result", "passed" if found.passed else "FAILED"),
        ]
        print_table(None, rows)
    if not found.passed:
        raise FedprivError(
            f"{compressor} claims ε = {found.epsilon_claimed:g} per report, but "
            f"{' and '.join(found.failures)}. Do not rely on it"
        )
