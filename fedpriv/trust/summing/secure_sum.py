"""Masks that cancel in the sum of all nodes' answers, modulo 2³², and in no smaller sum.

Each pair of nodes shares a secret by X25519. HKDF turns it into an AES-CTR key, bound to the
roster, both nodes' places in it, the run's terms and the round. No node ever reveals a mask, so
there is no recovery step for a server to abuse. With spare nodes a sum is over a list of members,
and its masks are also bound to that list and to what was asked.

A simulation holds every node's secrets anyway. So there a node masks with its two neighbours in a
ring only: the answers have the same law and the same total, and the cost is linear in the nodes.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedpriv.errors import Refusal
from fedpriv.numerics.randomness import Key
from fedpriv.trust.seams import Peers

Uint32s = NDArray[np.uint32]


class Identified(Protocol):
    """Terms, of training or of any other job."""

    @property
    def identity(self) -> bytes: ...


def public_key(private_key: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def simulated_peers(key: Key, nodes: int) -> list[Peers]:
    private = [key.derive("masks", node).material for node in range(nodes)]
    roster = tuple(map(public_key, private))
    return [Peers(own, roster) for own in private]


@dataclass(frozen=True)
class RingPeers(Peers):
    """For simulations alone: all nodes know `private_key`, and the roster is only counted."""

    place: int

    @classmethod
    def of(cls, key: Key, nodes: int, place: int) -> "RingPeers":
        return cls(key.derive("masks").material, (b"",) * nodes, place)


@dataclass(frozen=True)
class Masks:
    place: int
    binding: str
    secrets: Sequence[bytes] = field(repr=False)  # by the peer's place

    @staticmethod
    def agree(peers: Peers, terms: Identified) -> "Masks":
        if isinstance(peers, RingPeers):
            secrets = (peers.private_key,) * len(peers.roster)
            return _RingMasks(peers.place, terms.identity.hex(), secrets)
        own, roster = public_key(peers.private_key), peers.roster
        if own not in roster:
            raise Refusal("this node's own key is not in the roster that its owner approved")
        private, place = X25519PrivateKey.from_private_bytes(peers.private_key), roster.index(own)
        try:
            shared = [private.exchange(X25519PublicKey.from_public_bytes(key)) for key in roster]
        except ValueError:
            raise Refusal("the roster holds something that is no usable X25519 key") from None
        # Several spellings of a key give one secret, so it is the secrets that must differ.
        if len(set(shared)) < len(roster):
            raise Refusal("the roster holds one key twice")
        binding = hashlib.sha256(b"".join(roster) + terms.identity).hexdigest()
        return Masks(place, binding, shared)

    def check(self, members: Sequence[int] | None, spares: int) -> None:
        """A list may leave out `spares` nodes. That lists only shrink is the ledger's to check."""
        if (members is None) != (not spares):
            raise Refusal("a request must list its members if, and only if, there are spare nodes")
        if members is None:
            return
        roster = set(range(len(self.secrets)))
        if self.place not in members or not roster.issuperset(members):
            raise Refusal("the members must be places in the roster, and this node one of them")
        if len(set(members)) < len(roster) - spares:
            raise Refusal(f"a sum needs at least {len(roster) - spares} of the roster's nodes")

    def applied(
        self, words: Uint32s, round: int, members: Sequence[int] | None = None, subject: bytes = b""
    ) -> Uint32s:
        """Among all nodes, or among the `members` that were asked about the same `subject`."""
        assert members is None or subject
        masked, listed = words.copy(), [] if members is None else [list(members), subject.hex()]
        among = range(len(self.secrets)) if members is None else sorted(set(members))
        for peer in self._partners(among) - {self.place}:
            secret = self.secrets[peer]
            purpose = ["fedpriv sum", self.binding, *sorted((self.place, peer)), round, *listed]
            key = HKDF(SHA256(), 32, salt=None, info=json.dumps(purpose).encode()).derive(secret)
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
            mask = np.frombuffer(stream.update(bytes(4 * len(words))), "<u4")
            (np.add if peer > self.place else np.subtract)(masked, mask, out=masked)
        return masked

    def _partners(self, members: Sequence[int]) -> set[int]:
        return set(members).intersection(range(len(self.secrets)))


class _RingMasks(Masks):
    def _partners(self, members: Sequence[int]) -> set[int]:
        own = members.index(self.place)
        return {members[own - 1], members[(own + 1) % len(members)]}
