import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpriv import PayloadError
from fedpriv.compressors import packing


def test_fields_are_written_highest_bit_first():
    assert packing.pack(np.array([0b101, 0b011, 0b111]), 3) == bytes([0b10101111, 0b10000000])


@given(st.integers(1, 63), st.lists(st.integers(0, 17), max_size=4))
def test_payloads_unpack_join_and_split(width, counts):
    fields = np.random.default_rng(0).integers(2**width, size=sum(counts))
    whole = packing.pack(fields, width)
    assert len(whole) == -(-len(fields) * width // 8)
    assert (packing.unpack(whole, len(fields), width) == fields).all()
    parts = [packing.pack(part, width) for part in np.split(fields, np.cumsum(counts))[:-1]]
    assert packing.join(parts, counts, width) == whole
    singles = [row.tobytes() for row in packing.split(whole, len(fields), width)]
    assert singles == [packing.pack(field, width) for field in fields]


def test_joining_checks_each_length():
    with pytest.raises(PayloadError):
        packing.join([b"a", b"bcd"], [2, 2], 8)
