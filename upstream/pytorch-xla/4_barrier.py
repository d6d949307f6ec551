"""Make barrier wait for the other ranks

barrier returned at once, so a rank could read a checkpoint that another
was still writing. Run an all-reduce across the group and read its result,
which exists only after every member has joined.
"""

# -- file torch_xla/distributed/xla_backend.py
# -- before ProcessGroupXla.barrier:_ret_work
# Pending work may differ by rank, so keep it out of the barrier's program.
torch_xla.sync()
if self.size() > 1:
  arrived = torch.ones(1, dtype=torch.int32).to(torch_xla.device())
  xm.all_reduce(xm.REDUCE_SUM, [arrived], groups=self._mesh, pin_layout=False)
  torch_xla.sync()
  arrived.cpu()  # Blocks until the all-reduce has finished.


# -- file test/pjrt/test_process_group_values.py
# -- append ProcessGroupValuesTest
@staticmethod
def _barrier(folder):
  rank, world = dist.get_rank(), dist.get_world_size()
  for step, (group, members) in enumerate([(None, range(world)), _subgroup()]):
    dist.barrier(group)  # Compiles, which could otherwise pass for waiting.
    if rank == members[-1]:
      time.sleep(1)
    os.mkdir(f'{folder}/{step}-{rank}')
    dist.barrier(group)
    late = [m for m in members if not os.path.exists(f'{folder}/{step}-{m}')]
    assert not late, f'rank {rank} left the barrier before ranks {late} came'


def test_barrier_waits(self):
  with tempfile.TemporaryDirectory() as folder:
    _on_all_ranks(self._barrier, folder)
