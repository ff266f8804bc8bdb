"""A host and a port, as people type them."""

import ipaddress
import re
from dataclasses import dataclass

from fedpriv.errors import InputError

_HOST_NAME = r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str, default_port: int) -> "Address":
        """Read HOST or HOST:PORT. An IPv6 address with a port stands in brackets."""
        found = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", text)
        host, port = (found[1] or found[2], found[3]) if found else (text, None)
        address = cls(host, default_port if port is None else int(port))
        if not (address.ip or re.fullmatch(_HOST_NAME, host)) or not 0 < address.port < 2**16:
            raise InputError(f"cannot read {option} {text!r}: write it as HOST or HOST:PORT")
        return address

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return None if "%" in self.host else ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
