"""Respect the group in reduce, gather and all_to_all

torch.distributed passes the root as a rank within the group, but reduce
and gather compared it with the global ordinal. reduce and both forms of
all_to_all also ran across the whole world, whatever the group, and a
gather of 0-d tensors expected a value from every rank of the world.

On a TPU, the members of an all-gather must run the same program, and one
program cannot hold both pinned and unpinned all-reduces. So gather first
launches pending work, and reduce is unpinned like the other methods.
"""


# -- file torch_xla/distributed/xla_backend.py
# -- before ProcessGroupXla._get_reduce_type
def _replica_groups(self):
  return self._mesh or [list(range(self.size()))]


# -- replace ProcessGroupXla.reduce:global_ordinal
rank = self.rank()

# -- replace ProcessGroupXla.reduce:all_reduce
result = xm.all_reduce(reduce_type, tensor, groups=self._mesh, pin_layout=False)

# -- replace ProcessGroupXla.alltoall:all_to_all
stacked_results = xm.all_to_all(
  stacked_inputs, 0, 0, split_count, groups=self._replica_groups()
)

# -- replace ProcessGroupXla.alltoall_base:world_size
split_count = self.size()

# -- replace ProcessGroupXla.alltoall_base:all_to_all
result = xm.all_to_all(
  input, 0, 0, split_count, groups=self._replica_groups(), pin_layout=False
)

# -- replace ProcessGroupXla.gather:global_ordinal
rank = self.rank()
# Only the root has made outputs, so keep pending work out of the program.
torch_xla.sync()

# -- replace ProcessGroupXla.gather:world_size
for output, value in zip(output_tensors, gathered_tensor):
  output.copy_(value)


# -- file test/pjrt/test_process_group_values.py
# -- append ProcessGroupValuesTest
@staticmethod
def _reduce():
  group, members = _subgroup()
  rank, root = dist.get_rank(), members[-1]
  tensor, pending = _xla([rank, 1]), _xla([1])
  dist.all_reduce(pending, group=group)  # It shares a program with the reduce.
  dist.reduce(tensor, dst=root, group=group)
  _expect(tensor, [sum(members), len(members)] if rank == root else [rank, 1])
  _expect(pending, [len(members)])


def test_reduce_in_subgroup(self):
  _on_all_ranks(self._reduce)


@staticmethod
def _gather():
  group, members = _subgroup()
  rank, root = dist.get_rank(), members[-1]
  for value_of in (lambda r: [r, 10 + r], lambda r: 10 + r):
    tensor = _xla(value_of(rank))
    outputs = [torch.zeros_like(tensor) for _ in members if rank == root]
    dist.gather(tensor, outputs, dst=root, group=group)
    for member, output in zip(members, outputs):
      _expect(output, value_of(member))


def test_gather_in_subgroup(self):
  _on_all_ranks(self._gather)


@staticmethod
def _all_to_all():
  rank, world = dist.get_rank(), dist.get_world_size()
  for group, members in ((None, range(world)), _subgroup()):
    sent = [100 * rank + member for member in members]
    expected = [100 * member + rank for member in members]

    outputs = [_xla([-1]) for _ in members]
    dist.all_to_all(outputs, [_xla([value]) for value in sent], group=group)
    _expect(torch.cat(outputs), expected)

    output = _xla([-1] * len(members))
    dist.all_to_all_single(output, _xla(sent), group=group)
    _expect(output, expected)


def test_all_to_all_in_subgroup(self):
  _on_all_ranks(self._all_to_all)
