"""The wording of errors."""

import pickle

import pytest

from torch_xla_ext import CollectiveError, Options
from torch_xla_ext.errors import name_ranks

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("ranks", "text"),
    [([2], "rank 2"), ([3, 0, 1], "ranks 0, 1, 3"), (set(range(4096)) - {7}, "ranks 0-6, 8-4095")],
)
def test_rank_lists_stay_short(ranks, text):
    assert name_ranks(ranks) == text


def test_pickles_of_commit_429a07a_load():
    error = b"ctorch_xla_ext.errors\nCollectiveError\n(Vlost\ntR(dVculprits\n(lI3\nasb."
    options = (
        b"ccopy_reg\n_reconstructor\n(ctorch_xla_ext.options\nOptions\nc__builtin__\nobject\nNtR"
        b"(dVfuse\nI00\nsVchecks\nI01\nsVmax_object_bytes\nI7\nsVsubgroups_on_device\nI01\nsb."
    )
    assert pickle.loads(options) == Options(fuse=False, max_object_bytes=7)
    loaded = pickle.loads(error)
    assert (type(loaded), str(loaded), loaded.culprits) == (CollectiveError, "lost", [3])
