"""The wording of errors."""

import pytest

from torch_xla_ext._errors import name_ranks

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("ranks", "text"),
    [([2], "rank 2"), ([3, 0, 1], "ranks 0, 1, 3"), (set(range(4096)) - {7}, "ranks 0-6, 8-4095")],
)
def test_rank_lists_stay_short(ranks, text):
    assert name_ranks(ranks) == text
