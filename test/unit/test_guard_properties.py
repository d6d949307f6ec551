"""Seeded property tests of the links between ranks, and of their agreement."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_xla_ext.guard import agreement, links
from torch_xla_ext.guard.calls import Call

pytestmark = pytest.mark.quick


@given(st.integers(1, 300) | st.just(4096))
def test_the_links_reach_every_rank_once_in_logarithmic_steps(size):
    todo = [links.steps(rank, size) for rank in range(size)]
    assert max(map(len, todo)) <= size.bit_length() + 1
    values, mail = [1 << rank for rank in range(size)], {}
    while any(todo):
        before = sum(map(len, todo)), len(mail)
        for rank in (rank for rank in range(size) if todo[rank]):
            peer, action = todo[rank][0]
            if action in ("send", "swap"):
                mail.setdefault((rank, peer), values[rank])
            if action == "send" or (peer, rank) in mail:
                if action != "send":
                    values[rank] = mail[peer, rank] + values[rank] * (action != "take")
                todo[rank].pop(0)
        assert (sum(map(len, todo)), len(mail)) != before, "deadlock"
    assert set(values) == {(1 << size) - 1}


@given(st.integers(1, 5), st.randoms(), st.booleans())
def test_ranks_agree_exactly_when_their_splits_match(size, random, spoil):
    sent = [[random.randrange(4) for _ in range(size)] for _ in range(size)]
    due = [list(column) for column in zip(*sent, strict=True)]
    due[random.randrange(size)][random.randrange(size)] += spoil
    call = Call("all_to_all", "test.py:1", "float32")
    ballots = [
        agreement.ballot(call, agreement.Terms(min(row), max(row)), rank, (row, due[rank]))
        for rank, row in enumerate(sent)
    ]
    expected = None if spoil else (min(map(min, sent)), max(map(max, sent)), 0, 0, 0)
    assert agreement.outcome(functools.reduce(agreement.merge, ballots)) == expected
