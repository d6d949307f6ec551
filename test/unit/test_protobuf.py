"""Reading and writing protobuf fields."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_xla_ext.utils import protobuf

pytestmark = pytest.mark.quick


@given(st.lists(st.integers(0, 2**64 - 1)), st.lists(st.binary()), st.binary())
def test_protobuf_fields_round_trip(numbers, blobs, other):
    message = protobuf.replace(protobuf.encode((1, numbers), (300, blobs), (7, b"old")), (7, other))
    assert protobuf.integers(message, 1) == numbers
    assert protobuf.submessages(message, 300) == blobs
    assert protobuf.submessage(message, 7) == other
