"""A summary's privacy statement, for readers who are new to differential privacy."""

import math
from collections.abc import Mapping
from typing import Any

DIFFERENT_TRUST = (
    "These runs mix local and central ε, which rest on different trust and adjacency, so equal "
    "numbers are not equal protection. Local ε holds against the server, when a client's data is "
    "replaced by any other. Central ε trusts the server and the nodes, and holds when a client's "
    "updates are replaced by zeros, which is a smaller change."
)
_TRUST = {
    "local": (
        "The server is not trusted. Each client clips and randomises its update before it leaves, "
        "so the guarantee covers everything that the server receives, and the model too.",
        "replaced by any other data",
        "set of reports",
    ),
    "central": (
        "The server and the nodes are trusted. They see clipped updates, or their sums, without "
        "noise. The server adds the noise, so the guarantee covers the models that it releases.",
        "zeroed out, so that it contributes nothing",
        "set of released models",
    ),
}


def budget_text(privacy: Mapping[str, Any]) -> str:
    if privacy["trust"] == "none":
        return "no privacy"
    return f"ε = {privacy['epsilon']:.4g}, δ = {privacy['delta']:g}"


def explain(privacy: Mapping[str, Any]) -> list[str]:
    """Paragraphs on who is trusted, and on what ε and δ mean."""
    if privacy["trust"] == "none":
        return ["This run has no privacy guarantee. It is a reference for the private runs."]
    trust, change, outcome = _TRUST[privacy["trust"]]
    epsilon, delta = privacy["epsilon"], privacy["delta"]
    factor = f"e^{epsilon:.4g}" if epsilon > 13 else f"{_rounded_up(math.exp(epsilon)):,.10g}"
    slack = f", give or take a probability of {delta:g}" if delta else ""
    return [
        f"Each client has {privacy['trust']} differential privacy with {budget_text(privacy)} for "
        f"the whole run, by the {privacy['mechanism']} mechanism. {trust}",
        f"If one client's whole data were {change}, no {outcome} would become more than {factor} "
        f"times as likely, or as unlikely{slack}. This is {privacy['adjacency']} adjacency. "
        "A smaller ε protects more.",
    ]


def _rounded_up(factor: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(factor)) - 2)
    return math.ceil(factor / unit) * unit
