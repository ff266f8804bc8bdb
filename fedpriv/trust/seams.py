"""What a trust model is: a plan made on the server, and the two sides that carry it out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedpriv.config import PrivacyConfig
from fedpriv.errors import InputError, Refusal
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.numerics.randomness import Key
from fedpriv.sampling import Sampler, make_sampler
from fedpriv.trust.views import View
from fedpriv.wire import Encoding, Guarantee, Reply, Request, Terms

Indices = NDArray[np.int64]
Adjacency = Literal["replacement", "zero-out"]
Statement = Mapping[str, Any]

LARGE_ROUND_BYTES = 1_000_000


class Updates(Protocol):
    """The updates of one batch of clients, each of which depends on its own data alone."""

    @property
    def on_cpu(self) -> bool: ...

    @property
    def weight(self) -> float:
        """What they count for together. Each is at most 1, and is in its update already."""

    def __len__(self) -> int: ...

    def rows(self, clip: float, *, small: bool = False) -> Iterator[Any]:
        """A few rows at a time, in units of the clip, for a compressor to cut to norm 1.

        They are arrays if `on_cpu`, else tensors. `small` chunks fit a core's own cache.
        """

    def clipped_sum(self, clip: float) -> NDArray[Any]: ...


# Trains the clients in these slots. Each batch comes with a secret generator of its own.
Train = Callable[[Indices], Iterator[tuple[Updates, np.random.Generator]]]
# Gives a `Train` at these weights, whose draws follow the request's round.
Trainer = Callable[[Request, NDArray[np.float32]], Train]


@dataclass(frozen=True)
class Membership:
    """What a node that chooses its own clients holds for a whole run.

    Simulated nodes that stand for one party share the slots and key, and each does its `part`.
    """

    slots: Indices
    key: Key
    part: tuple[int, int] = (0, 1)
    timed: bool = True  # whether the server can see how long an answer takes


@dataclass(frozen=True)
class Peers:
    """A node's X25519 private key, and the public keys that its owner pinned, its own included."""

    private_key: bytes
    roster: tuple[bytes, ...]


@dataclass(frozen=True)
class Price:
    """What a report costs a client or, with `covers`, what a plan of that many reports does."""

    epsilon: float
    delta: float
    adjacency: Adjacency
    covers: int | None = None
    # Amplification counts the chance of not being picked, so those who never are pay too.
    charges_everyone: bool = False


class NodeSide(ABC):
    """Prices and answers, for the simulation, the deployed node and the Flower mod alike."""

    # If so, a request names no clients, and the price is paid once for the whole run.
    chooses_clients: ClassVar[bool] = False

    @property
    def rounds(self) -> int:
        """The rounds that the price pays for, where the node chooses its clients."""
        return 0

    def settled(self, clients: int) -> bytes:
        """Whatever must not change within such a run, beside its terms and the node's clients."""
        return b""

    def reports(self, round: int, clients: int) -> int | None:
        """How many reports such a node's answer holds, if the server may know."""
        return None

    def chosen(self, request: Request, membership: Membership | None) -> Indices:
        """The slots whose updates the answer holds. It may train others, to hide its timing."""
        return request.named

    def check(self, request: Request) -> None:
        """Refuse a request that cannot be answered, before anything is paid for it."""
        if request.members is not None:
            raise Refusal("this run has no spare nodes, so a request lists no members")

    @abstractmethod
    def price(self, clients: int) -> Price:
        """The cost to each client of a node on which this many take part."""

    @abstractmethod
    def answer(self, request: Request, train: Train, membership: Membership | None) -> Reply: ...

    def answer_from(
        self,
        request: Request,
        weights: NDArray[np.float32],
        trainer: Trainer,
        membership: Membership | None,
    ) -> Reply:
        """For a caller that can train at any weights, so that the node may take its own steps."""
        return self.answer(request, trainer(request, weights), membership)


@dataclass(frozen=True)
class Contribution:
    """A node's payload, the number of clients that it stands for, and its first report's number."""

    clients: int
    payload: bytes
    first: int = 0
    node: int = 0  # its place, where nodes choose their clients


class Estimate(NamedTuple):
    """The mean update, the reports behind it, and the payloads that were too unsound to count."""

    mean: NDArray[np.float32]
    reports: int
    dropped: int


class ServerSide(ABC):
    """It keeps no state but what the run's key gives, so a checkpoint needs none of it."""

    @property
    def spares(self) -> int:
        """How many of the nodes that it `lacks` may be given up for good."""
        return 0

    def first_reports(self, round: int, asked: Sequence[int]) -> list[int]:
        """Where each node's reports begin within the round, given how many each is asked for."""
        return [0] * len(asked)

    def lacks(self, offered: Contribution | None) -> bool:
        """Whether the round must wait, if this is all that one of the nodes has sent."""
        return False

    @abstractmethod
    def estimate(self, round: int, offered: Sequence[Contribution]) -> Estimate: ...

    def node_mean(self, round: int, part: Contribution) -> Estimate:
        """The mean update of one node's clients, unless the plan `needs_the_mean`."""
        return self.estimate(round, [part])


@dataclass(frozen=True)
class Sizes:
    """The public sizes of a run. `dim` is the length of a client's vector, which ends in `votes`.

    `momentum` and `decay` describe the server's steps, exactly if `plain_steps`. `node_sizes` is
    known in a deployment, or where the data names the nodes. With `node_steps`, a round is that
    many steps at `node_rate`, each with its own cohort and noise.
    """

    clients: int
    clients_per_round: int
    rounds: int
    dim: int
    nodes: int
    momentum: float = 0.0
    decay: float | None = 1.0  # None while it depends on a learning rate that is not set
    plain_steps: bool = True
    dropout: float = 0.0
    node_sizes: tuple[int, ...] | None = None
    node_steps: int = 1
    node_rate: float = 0.0
    votes: int = 0
    weighted: bool = False  # clients count by their sizes
    fixed_denominator: bool = True  # also where no guarantee rests on it

    @property
    def steps(self) -> int:
        """What the sampler and the noise count as their rounds."""
        return self.rounds * self.node_steps

    def sampler(self, name: str | None) -> Sampler:
        return make_sampler(
            name, clients=self.clients, clients_per_round=self.clients_per_round, rounds=self.steps
        )


@dataclass(frozen=True)
class PrivacyPlan(ABC):
    """What is accounted is what runs: the statement and both sides all come from here."""

    privacy: PrivacyConfig
    shape: Sizes
    sampler: Sampler

    @property
    def clip(self) -> float:
        """The bound on a client's vector. The plan has put a number in place of any word."""
        assert self.privacy.clip is not None
        return float(self.privacy.clip)

    @property
    @abstractmethod
    def guarantee(self) -> Guarantee | None: ...

    @abstractmethod
    def epsilon_after(self, round: int) -> float | None: ...

    @abstractmethod
    def encoding(self, key: Key) -> Encoding:
        """What nodes are told. It reveals nothing of `key`."""

    @abstractmethod
    def server(self, key: Key) -> ServerSide: ...

    @property
    def noise_to_signal(self) -> float:
        """The norm of the noise that the run adds up, over the most that its updates can add up."""
        return 0.0

    @property
    def stored(self) -> NoisePlan | None:
        """What a resumed run must find unchanged, and gets back."""
        return None

    @property
    def needs_the_mean(self) -> str | None:
        """Why the server cannot combine the nodes' answers by another rule, with the remedy."""
        return (
            "this run's noise is made for the sum of the nodes' answers. Set privacy.trust to "
            '"distributed", or remove training.aggregate'
        )

    @property
    def bits_per_report(self) -> int:
        return 32 * self.shape.dim

    @property
    def round_bytes(self) -> int:
        """The uplink of one round in which nobody drops out."""
        senders = min(self.shape.nodes, round(self.sampler.expected_cohort))
        return senders * self.bits_per_report // 8

    @property
    def has_large_rounds(self) -> bool:
        """Whether a round's answers are worth adding up where they are made."""
        return self.round_bytes >= LARGE_ROUND_BYTES

    @property
    def largest_reply(self) -> int:
        """The most bytes that one node's payload can have."""
        return self.bits_per_report // 8

    def figures(self) -> dict[str, Any]:
        """Its own part of the statement."""
        return {}

    def caveats(self) -> list[str]:
        return []

    def preview(self) -> dict[str, Any]:
        """What only a dry run shows."""
        return {}

    def view(self, key: Key) -> View | None:
        """What its adversary sees of the run with this key. Without one, it cannot be audited."""
        return None

    def remedy(self) -> str:
        """What to change when the noise swamps the signal."""
        return "Raise training.clients_per_round (with data.clients) or privacy.epsilon"


@dataclass(frozen=True)
class Words:
    """For readers who are new to differential privacy."""

    trusted: Callable[[Statement], str]  # who must be trusted, and for what
    outcome: str  # what the guarantee covers


@dataclass(frozen=True, kw_only=True)
class TrustModel:
    name: str
    adjacency: Adjacency | None
    takes: Callable[[str], bool]  # a mechanism's name
    keys: frozenset[str]  # those of [privacy] that it reads, beside mechanism, clip and options
    plan: Callable[[PrivacyConfig, Sizes, NoisePlan | None], PrivacyPlan]
    accept: Callable[[Terms, int, Peers | None], NodeSide]
    words: Words | None = None
    defaults: Callable[[PrivacyConfig, int], dict[str, Any]] = lambda privacy, clients: {}
    # One report a client, whose error falls with the root of their number; or one sum a node.
    sends_reports: bool = False
    exact_mean: bool = False  # the server divides by the weight of those who answered
    trusts_server: bool = False  # to add the noise, so that nodes add none to a question
    nodes_choose: bool = False  # their own clients, so that the server names none
    nodes_step: bool = False  # on their own, between two averages
    one_party: bool = False  # a simulation's nodes act as one
    hides_order: bool = False  # its ε counts on nobody learning in which round a client reported
    default_nodes: int | None = None
    # For `fedpriv plan`, which ranks those that have a best mechanism.
    best_mechanism: str | None = None
    needs_delta: bool = True
    trusted_party: str = ""


def budget_defaults(
    privacy: PrivacyConfig, clients: int, needs_delta: bool = True, needing: str = ""
) -> dict[str, Any]:
    if not (privacy.epsilon or privacy.epsilon_per_report or privacy.noise_multiplier):
        raise InputError("privacy.epsilon is not set: give each client's budget for the whole run")
    if needs_delta and privacy.delta == 0:
        needing = needing or privacy.mechanism
        raise InputError(f"{needing} needs privacy.delta above 0, such as 1e-5")
    return {"delta": privacy.delta or default_delta(clients)} if needs_delta else {}


def default_delta(clients: int) -> float:
    return float(f"1e-{max(5, len(str(clients - 1)) + 1)}")
