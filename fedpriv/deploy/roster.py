"""The roster: every node's public key for the secure sum, as the owners pin it."""

import json
from pathlib import Path
from typing import Annotated

from cryptography.hazmat.primitives.asymmetric import x25519
from pydantic import Field

from fedpriv.deploy import keys
from fedpriv.deploy.layout import Document, NodeName, ServerFolder
from fedpriv.errors import InputError
from fedpriv.files import read_bytes

ExchangeKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Roster(Document):
    nodes: list[tuple[NodeName, ExchangeKey]]

    @classmethod
    def of(cls, server: ServerFolder) -> "Roster":
        """Of the admitted nodes that have given the server such a key."""
        paths = sorted(server.node_keys.glob("*.exchange"))
        return cls(nodes=[(path.stem, read_bytes(path).decode().strip()) for path in paths])

    @property
    def keys(self) -> dict[str, bytes]:
        """In the order of the names, which gives each node its place."""
        return {name: bytes.fromhex(key) for name, key in sorted(self.nodes)}

    @property
    def fingerprint(self) -> str:
        return keys.fingerprint(json.dumps(sorted(self.nodes)).encode())

    def check(self, source: Path) -> None:
        """Keys are compared by a secret that they give, since one key has several spellings."""
        probe, names = x25519.X25519PrivateKey.generate(), dict[bytes, str]()
        for name, key in self.nodes:
            if name in names.values():
                raise InputError(f"{source} names node {name} twice. Do not use it")
            try:
                secret = probe.exchange(
                    x25519.X25519PublicKey.from_public_bytes(bytes.fromhex(key))
                )
            except ValueError:
                raise InputError(
                    f"{source} gives node {name} a key that hides nothing. Do not use it"
                ) from None
            if secret in names:
                raise InputError(
                    f"{source} gives nodes {names[secret]} and {name} the same key, which could "
                    "cancel a node's masks. Do not use it"
                )
            names[secret] = name
