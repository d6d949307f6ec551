"""Seeded property tests of the links between ranks, and of their agreement."""

import functools
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_xla_ext.guard import _native, agreement, links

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
    ballots = [
        agreement.ballot(
            "all_to_all",
            "float32",
            agreement.Terms(min(row), max(row)),
            rank,
            (tuple(row), tuple(due[rank])),
        )
        for rank, row in enumerate(sent)
    ]
    expected = None if spoil else (min(map(min, sent)), max(map(max, sent)), 0, 0, 0)
    assert agreement.outcome(functools.reduce(_native.merge_ballots, ballots)) == expected


@given(st.integers(2, 9), st.randoms())
def test_a_vote_shows_every_rank_who_came_last(size, random):
    pairs = {(a, b): socket.socketpair() for a in range(size) for b in range(a)}
    ends = {key: pair[0] for key, pair in pairs.items()}
    ends |= {key[::-1]: pair[1] for key, pair in pairs.items()}
    for end in ends.values():
        end.setblocking(False)
    ranks = [
        _native.Agreement(
            rank, size, [(ends[rank, peer].fileno(), do) for peer, do in links.steps(rank, size)]
        )
        for rank in range(size)
    ]
    *_, last = order = random.sample(range(size), size)
    for count, rank in enumerate(order, 1):
        ranks[rank].vote(agreement.ballot("call", "", agreement.Terms(rank, rank), rank, None), 0)
        for _ in range(size):  # Those that have come get as far as they can, the newest first.
            done = [ranks[each].advance(0) for each in reversed(order[:count])]
    assert all(done)
    assert {agreement.outcome(rank.result()) for rank in ranks} == {(0, size - 1, 0, 0, 0)}
    for rank in order:
        votes = [wait.votes for wait in ranks[rank].waits()]
        assert votes == [int(peer == last != rank) for peer in range(size)]
    for end in ends.values():
        end.close()
