"""Scatter 0-d and 64-bit tensors, and within groups

scatter was a reduce_scatter of the root's tensors and everyone else's
zeros. That cannot concatenate 0-d tensors, and the TPU compiler refuses
a reduce-scatter of int64 or float64. It also took its root and its size
from the world instead of the group.

Stack the tensors, add the stacks with all_reduce, and keep this rank's row.
"""

# -- file torch_xla/distributed/xla_backend.py
# -- unimport ReduceScatterOptions

# -- replace ProcessGroupXla.scatter:global_ordinal
if self.rank() != opts.rootRank:
  input_tensors_list = [
    [torch.zeros_like(output)] * self.size() for output in output_tensor_list
  ]

# -- replace ProcessGroupXla.scatter:ReduceScatterOptions
for output, inputs in zip(output_tensor_list, input_tensors_list):
  shapes = [tuple(tensor.shape) for tensor in inputs]
  if shapes != [tuple(output.shape)] * self.size():
    raise ValueError(
      f'scatter expects {self.size()} tensors of shape '
      f'{tuple(output.shape)}, but got shapes {shapes}'
    )
  stacked = torch.stack(inputs).detach()
  # The root's graph differs from the others', and so could its layouts.
  # Between two syncs, all members run the same program.
  torch_xla.sync()
  # A TPU has no 64-bit reduce-scatter, and its all-to-all waits for every
  # chip, even those outside the group.
  xm.all_reduce(xm.REDUCE_SUM, [stacked], groups=self._mesh, pin_layout=False)
  torch_xla.sync()
  with torch.no_grad():
    output.copy_(stacked[self.rank()])

# -- replace ProcessGroupXla.scatter:SUM

# -- replace ProcessGroupXla.scatter:reduce_scatter
return _ret_work(output_tensor_list)


# -- file test/pjrt/test_process_group_values.py
# -- append ProcessGroupValuesTest
@staticmethod
def _check_scatter(group, members, dtype, value_of):
  rank, root = dist.get_rank(), members[-1]
  inputs = [_xla(value_of(m), dtype) for m in members if rank == root]
  output = _xla(value_of(-1), dtype)
  dist.scatter(output, inputs, src=root, group=group)
  _expect(output, value_of(rank))


@classmethod
def _scatter_types(cls):
  world = range(dist.get_world_size())
  cls._check_scatter(None, world, torch.int64, lambda r: [2**62 + r, -r])
  cls._check_scatter(None, world, torch.float64, lambda r: [r + 2**-30])
  cls._check_scatter(None, world, torch.float32, lambda r: r + 0.5)
  cls._check_scatter(None, world, torch.bool, lambda r: [r == 1, r != 1])


def test_scatter_64_bit_and_0d(self):
  _on_all_ranks(self._scatter_types)


@classmethod
def _scatter_subgroup(cls):
  group, members = _subgroup()
  # Each half scatters another shape, and so runs another program.
  rows = 1 + members[0]
  cls._check_scatter(group, members, torch.float32, lambda r: [[r, 1]] * rows)


def test_scatter_in_subgroup(self):
  _on_all_ranks(self._scatter_subgroup)
