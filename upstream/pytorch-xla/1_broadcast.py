"""Keep NaN in a receive buffer out of a broadcast

Receivers cleared their buffers by multiplying them by zero, but zero
times NaN or Inf is NaN, which the sum then gave to every rank, the root
included. Clear them with a mask, in the functional broadcast too.
"""

# -- file torch_xla/core/xla_model.py
# -- replace collective_broadcast:no_grad
# Receivers contribute zeros to the sum. The mask is device data, so that all
# replicas trace one graph. A product with zero would not clear NaN or Inf.
is_receiver = torch.tensor(runtime.global_ordinal() != root_ordinal)
with torch.no_grad():
  for tensor in tensors:
    mask = send_cpu_data_to_device(is_receiver, tensor.device)[0]
    tensor.masked_fill_(mask, 0)

# -- file torch_xla/_internal/c10d_registration.py
# -- replace broadcast_xla:no_grad
with torch.no_grad():
  # The mask is device data, so that all replicas trace one graph.
  is_receiver = torch.tensor(xr.global_ordinal() != src)
  mask = xm.send_cpu_data_to_device(is_receiver, self.device)[0]
  term = self.masked_fill(mask, 0)
  return xm.all_reduce(xm.REDUCE_SUM, term, groups=ranks)

# -- file test/pjrt/test_process_group_values.py
# -- create
"""Checks the values that ProcessGroupXla delivers.

Run it on one host with an even number of devices, at least four.
"""

import faulthandler
import os
import tempfile
import time
import traceback

from absl.testing import absltest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_backend


def _run_rank(index, check, *args):
  faulthandler.dump_traceback_later(300, exit=True)
  try:
    dist.init_process_group('xla', init_method='xla://')
    check(*args)
    dist.barrier()
  except Exception:
    # Dying stops the other ranks. Raising would leave them in a collective.
    traceback.print_exc()
    os._exit(1)


def _on_all_ranks(check, *args):
  torch_xla.launch(_run_rank, args=(check, *args), start_method='fork')


def _subgroup():
  """Splits the world into even and odd ranks, and returns this rank's half."""
  world = dist.get_world_size()
  assert world >= 4 and world % 2 == 0, f'cannot halve {world} ranks'
  options = {'xla_pg_options': {'spmd': True}}
  halves = [list(range(first, world, 2)) for first in (0, 1)]
  groups = [dist.new_group(half, pg_options=options) for half in halves]
  return groups[dist.get_rank() % 2], halves[dist.get_rank() % 2]


def _xla(values, dtype=torch.float32):
  return torch.tensor(values, dtype=dtype).to('xla')


def _expect(tensor, values):
  torch_xla.sync()
  expected = torch.tensor(values, dtype=tensor.dtype)
  torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0)


class ProcessGroupValuesTest(absltest.TestCase):
  @staticmethod
  def _broadcast():
    sent = [1.5, -2.0, float('inf')]
    junk = [float('nan'), float('inf'), 7.0]
    for dtype in (torch.float32, torch.bfloat16):
      tensor = _xla(sent if dist.get_rank() == 1 else junk, dtype)
      _expect(torch.ops._c10d_functional.broadcast(tensor, 1, ''), sent)
      dist.broadcast(tensor, src=1)
      _expect(tensor, sent)

  def test_broadcast_overwrites_nan(self):
    _on_all_ranks(self._broadcast)


if __name__ == '__main__':
  absltest.main()
