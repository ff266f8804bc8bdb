"""Reports as real bits: fields back to back, highest bit first, and zeros to fill the last byte."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import PayloadError


def payload_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def index_bits(choices: int) -> int:
    return (choices - 1).bit_length()


def check_length(payload: bytes, count: int, bits: int) -> None:
    if count < 0 or len(payload) != payload_size(count, bits):
        raise PayloadError(
            f"{count} reports of {bits} bits cannot be a payload of {len(payload)} bytes"
        )


def pack(fields: NDArray[Any], width: int) -> bytes:
    """Whole numbers below 2^width, in `width` bits each. The width is at most 64."""
    octets = fields.reshape(-1, 1).astype(">u8").view(np.uint8)[:, 8 - payload_size(1, width) :]
    return np.packbits(np.unpackbits(octets, axis=1)[:, -width:]).tobytes()


def unpack(payload: bytes, count: int, width: int) -> NDArray[np.int64]:
    """The `count` fields of a payload. The width is at most 63."""
    bits = np.zeros((max(count, 0), 64), np.uint8)
    bits[:, -width:] = _bits(payload, count, width).reshape(count, width)
    return np.packbits(bits).view(">u8").astype(np.int64)


def join(payloads: Sequence[bytes], counts: Sequence[int], bits: int) -> bytes:
    """One payload that holds the reports of all of them, in order."""
    parts = list(zip(payloads, counts, strict=True))
    for payload, count in parts:
        check_length(payload, count, bits)
    if all(count * bits % 8 == 0 for count in counts[:-1]):
        return b"".join(payloads)
    return np.packbits(np.concatenate([_bits(*part, bits) for part in parts])).tobytes()


def split(payload: bytes, count: int, bits: int) -> NDArray[np.uint8]:
    """A row of bytes for each report: the payload that it would be by itself."""
    if bits % 8:
        return np.packbits(_bits(payload, count, bits).reshape(count, bits), axis=1)
    check_length(payload, count, bits)
    return np.frombuffer(payload, np.uint8).reshape(count, bits // 8)


def pack_floats(values: NDArray[Any]) -> bytes:
    return values.astype("<f4", copy=False).tobytes()


def unpack_floats(payload: bytes, count: int, dim: int, largest: float) -> NDArray[np.float32]:
    """`count` float32 vectors, none of whose values can honestly exceed `largest`."""
    check_length(payload, count, 32 * dim)
    values = np.frombuffer(payload, "<f4").reshape(count, dim)
    if count and not -largest <= values.min() <= values.max() <= largest:
        raise PayloadError("a report holds a NaN, an infinity or a value that no client sends")
    return values


def _bits(payload: bytes, count: int, width: int) -> NDArray[np.uint8]:
    check_length(payload, count, width)
    return np.unpackbits(np.frombuffer(payload, np.uint8), count=count * width)
