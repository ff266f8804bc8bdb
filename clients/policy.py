"""A data owner's policy: what their node may do, whatever a server asks."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from fedpriv import plugins
from fedpriv.accounting.composition import composed_epsilon
from fedpriv.clients.budget import Adjacency, Budget, Refusal, Reservation
from fedpriv.compressors.protocol import Compressor
from fedpriv.compressors.report_plan import plan_reports
from fedpriv.config import TableOptions
from fedpriv.errors import InputError, unknown
from fedpriv.files import check_format, read_toml
from fedpriv.plan.frozen import trust_of
from fedpriv.wire import Terms

FORMAT = 1
_MOST_PLANNED_REPORTS = 10**7

_Trust = Literal["local", "shuffle", "distributed", "central", "none"]


class Policy(TableOptions):
    """`epsilon` and `delta` cap what one client spends over all runs."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    format: int
    trust: _Trust | list[_Trust] = "local"
    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(ge=0, le=1)] = 0.0
    adjacency: Adjacency | None = None
    honest_nodes: Annotated[int, Field(ge=1)] = 1
    client_column: str
    mechanisms: list[str]
    models: list[str]
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)  # by model or custom mechanism

    @property
    def cap(self) -> Budget:
        """Unless it says otherwise, a cap is of the adjacency of the trust models it allows."""
        replaces = self.trusts <= {"local", "shuffle"}
        adjacency = self.adjacency or ("replacement" if replaces else "zero-out")
        return Budget(self.epsilon, self.delta, adjacency)

    @property
    def trusts(self) -> set[str]:
        """Those named, and local DP. Whoever accepts no privacy accepts central DP too."""
        named: set[str] = {self.trust} if isinstance(self.trust, str) else set(self.trust)
        return named | {"local"} | ({"central"} if "none" in named else set())

    def check_trust(self, trust: str, honest_nodes: int = 1) -> None:
        if trust not in self.trusts:
            raise Refusal(f"the owner has not agreed to {trust} trust")
        if honest_nodes > self.honest_nodes:
            raise Refusal(f"the owner allows at most honest_nodes = {self.honest_nodes}")

    def check(self, terms: Terms) -> None:
        """Refuse terms that the owner has not allowed. It imports and builds nothing."""
        encoding, training = terms.encoding, terms.training
        # The node adds noise only if the request says "local", so that word must fit the name.
        allowed = encoding.mechanism in self.mechanisms
        if not allowed or encoding.trust != trust_of(encoding.mechanism):
            raise Refusal(f"the owner allows only the mechanisms {self.mechanisms}")
        self.check_trust(encoding.trust)
        if training is None or training.model not in self.models:
            raise Refusal(f"the owner allows only the models {self.models}")
        # Options are arguments to the owner's code. A shipped mechanism is private with any.
        chosen = {training.model: training.model_options}
        if plugins.is_reference(encoding.mechanism):
            chosen[encoding.mechanism] = encoding.options
        for name, options in chosen.items():
            if options != self.options.get(name, {}):
                raise Refusal(f"the owner allows other options for {name}")


def read_policy(path: Path) -> Policy:
    content = read_toml(path)
    check_format(content.get("format"), FORMAT, path)
    try:
        policy = Policy.model_validate(content)
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            raise InputError(f"{path}: {unknown('key', key, Policy.model_fields)}") from None
        rule = "must be set" if first["type"] == "missing" else first["msg"]
        raise InputError(
            f"{path}: {key} {rule.replace('Input should', 'must').removeprefix('Value error, ')}"
        ) from None
    for name in policy.mechanisms:
        try:
            trust = trust_of(name)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        added_by_nodes = trust == "central" and "distributed" in policy.trusts
        if trust not in policy.trusts and not added_by_nodes:
            raise InputError(
                f"{path}: under {name} the server sees sums without noise. Remove it, or accept "
                f'that with trust = "{trust}"'
            )
    return policy


@dataclass(frozen=True)
class Price:
    """What one report costs a client or, with a reservation, what the whole plan does."""

    cost: Budget
    reservation: Reservation | None = None


def local_price(terms: Terms, codec: Compressor) -> Price:
    """Read from the compressor that will run. The ε that the server claims plays no part."""
    planned, encoding = terms.guarantee, terms.encoding
    each = Price(Budget(codec.epsilon, codec.delta, "replacement"))
    if planned is None or not planned.delta or not 1 < planned.reports <= _MOST_PLANNED_REPORTS:
        return each
    if codec.delta == 0:
        epsilon = composed_epsilon(codec.epsilon, planned.reports, planned.delta)
    elif encoding.mechanism == "gaussian-local":
        plan = plan_reports(
            encoding.mechanism,
            dim=codec.dim,
            reports_per_client=planned.reports,
            epsilon_per_report=codec.epsilon,
            delta=planned.delta,
        )
        if plan.delta_per_report != codec.delta:
            return each
        epsilon = plan.epsilon
    else:
        return each
    return Price(
        Budget(epsilon, planned.delta, "replacement"), _reservation(terms, planned.reports)
    )


def trusted_price(terms: Terms) -> Price:
    """The server adds the noise, so the node can only record the server's word."""
    if terms.encoding.trust == "none":
        return Price(Budget(float("inf")))
    planned = terms.guarantee
    if planned is None or planned.reports > _MOST_PLANNED_REPORTS:
        raise Refusal("a central-DP request must state the run's ε, δ and turns")
    return Price(Budget(planned.epsilon, planned.delta), _reservation(terms, planned.reports))


def _reservation(terms: Terms, reports: int) -> Reservation:
    return Reservation(hashlib.sha256(terms.model_dump_json().encode()).hexdigest()[:32], reports)
