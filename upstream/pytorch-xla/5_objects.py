"""Support the object collectives

all_gather_object, gather_object, broadcast_object_list and
scatter_object_list pickle into CPU tensors and pass them to allgather,
gather, broadcast and scatter, which took only XLA tensors. Let those four
carry CPU tensors through the device.

The bytes are padded to a power of two, or each new size of pickle would
compile new programs.
"""

# -- file torch_xla/distributed/xla_backend.py
# -- before logging
import functools

# -- before rendezvous
from torch.utils import _pytree as pytree


# -- before ProcessGroupXla
def _to_device_words(tensor):
  """Uploads a CPU tensor's bytes as int32, padded to a power of two."""
  size = max(1024, 1 << (tensor.nbytes - 1).bit_length())
  padded = torch.zeros(size, dtype=torch.uint8)
  padded[: tensor.nbytes].view(tensor.dtype).copy_(tensor.detach().flatten())
  return padded.view(torch.int32).to(torch_xla.device())


def _accept_cpu_tensors(collective):
  """Lets a collective that only moves data take CPU tensors.

  The object collectives of torch.distributed send their pickles in those.
  The first argument of `collective` must hold its outputs.
  """

  @functools.wraps(collective)
  def wrapper(self, *args, **kwargs):
    tensors = [x for x in pytree.tree_leaves(args) if torch.is_tensor(x)]
    if not tensors or any(t.device.type != 'cpu' for t in tensors):
      return collective(self, *args, **kwargs)
    if len(sizes := {t.nbytes for t in tensors}) > 1:
      raise ValueError(
        f'{collective.__name__} expects tensors of one size, '
        f'but got sizes of {sorted(sizes)} bytes'
      )

    # Pending work may differ by rank, so keep it out of this program.
    torch_xla.sync()
    staged = pytree.tree_map_only(torch.Tensor, _to_device_words, args)
    collective(self, *staged, **kwargs)
    torch_xla.sync()
    outputs = pytree.tree_leaves(args[0])
    for output, words in zip(outputs, pytree.tree_leaves(staged[0])):
      received = words.cpu().view(torch.uint8)[: output.nbytes]
      output.detach().copy_(received.view(output.dtype).view(output.shape))
    return _ret_work(outputs)

  return wrapper


# -- decorate ProcessGroupXla.allgather
_accept_cpu_tensors

# -- decorate ProcessGroupXla.broadcast
_accept_cpu_tensors

# -- decorate ProcessGroupXla.gather
_accept_cpu_tensors

# -- decorate ProcessGroupXla.scatter
_accept_cpu_tensors


# -- file test/pjrt/test_process_group_values.py
# -- append ProcessGroupValuesTest
@staticmethod
def _check_objects(group, members, length):
  rank, root = dist.get_rank(), members[-1]
  objects = [{'rank': (m,), 'text': 'x' * length * m} for m in members]
  mine = objects[members.index(rank)]

  received = [None] * len(members)
  dist.all_gather_object(received, mine, group=group)
  assert received == objects, received

  received = [None] * len(members) if rank == root else None
  dist.gather_object(mine, received, dst=root, group=group)
  assert received == (objects if rank == root else None), received

  received = list(objects) if rank == root else [None] * len(members)
  dist.broadcast_object_list(received, src=root, group=group)
  assert received == objects, received

  received, sent = [None], objects if rank == root else None
  dist.scatter_object_list(received, sent, src=root, group=group)
  assert received == [mine], received


@classmethod
def _objects(cls):
  world = range(dist.get_world_size())
  cls._check_objects(*_subgroup(), length=1000)
  cls._check_objects(None, world, length=0)
  compiles = met.metric_data('CompileTime')[0]
  cls._check_objects(None, world, length=1)
  assert met.metric_data('CompileTime')[0] == compiles, 'a new size compiled'


def test_object_collectives(self):
  _on_all_ranks(self._objects)
