"""Seeded property tests of how groups tile the replicas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_xla_ext.transport import routing

pytestmark = pytest.mark.quick


@given(st.integers(1, 6), st.integers(1, 6), st.randoms())
def test_any_group_that_divides_the_world_is_tiled(size, count, random):
    order = random.sample(range(size * count), size * count)
    members = random.sample(order, size)
    groups = routing.tile(members, order)
    assert tuple(members) in groups
    assert {len(group) for group in groups} == {size}
    assert sorted(replica for group in groups for replica in group) == sorted(order)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.randoms())
def test_the_groups_along_a_mesh_axis_share_one_tiling(shape, random):
    order = random.sample(range(int(np.prod(shape))), int(np.prod(shape)))
    for axis, size in enumerate(shape):
        groups = np.moveaxis(np.reshape(order, shape), axis, -1).reshape(-1, size).tolist()
        assert len({routing.tile(group, order) for group in groups}) == 1
