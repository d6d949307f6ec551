"""Gather and broadcast any picklable object on XLA

gather_object raised NotImplementedError, and so did gather_for_metrics
for anything but tensors. broadcast_object_list went through
xm.mesh_reduce, whose torch.load refuses most classes and which turns
tuples into lists.

Send pickles through the device, padded to a power of two so that a new
size seldom compiles a new program.
"""


# -- file src/accelerate/utils/operations.py
# -- before gather_object
def _tpu_gather_on_host(tensor):
    """Stacks a CPU tensor from every process. Pending work must have been launched with `xm.mark_step`."""
    gathered = xm.all_gather(tensor[None].to(PartialState().device), pin_layout=False)
    xm.mark_step()
    return gathered.cpu()


def _tpu_pad_payload(payload: bytes):
    """
    Returns `payload` in a CPU tensor that has the same size on all processes. XLA compiles once for each shape, so
    that size is a power of two. `pickle.loads` ignores the padding.
    """
    longest = _tpu_gather_on_host(torch.tensor([len(payload)])).max().item()
    size = max(1024, 1 << (longest - 1).bit_length())
    return torch.frombuffer(bytearray(payload.ljust(size, b"\0")), dtype=torch.int32)


def _tpu_gather_object(object: Any):
    # Launch pending work first: it may differ by process, and pickling a lazy tensor would run only a part of it.
    xm.mark_step()
    rows = _tpu_gather_on_host(_tpu_pad_payload(pickle.dumps(object)))
    return [item for row in rows for item in pickle.loads(row.numpy().tobytes())]


def _tpu_is_source(src: int):
    state = PartialState()
    if not 0 <= src < state.num_processes:
        raise ValueError(f"`from_process` must be between 0 and {state.num_processes - 1}, but got {src}.")
    return state.process_index == src


def _tpu_broadcast_object(object: Any, src: int):
    is_source = _tpu_is_source(src)
    xm.mark_step()
    # The other processes add zeros.
    words = _tpu_pad_payload(pickle.dumps(object) if is_source else b"").to(PartialState().device)
    xm.all_reduce(xm.REDUCE_SUM, [words], pin_layout=False)
    xm.mark_step()
    return object if is_source else pickle.loads(words.cpu().numpy().tobytes())


# -- replace gather_object:NotImplementedError
return _tpu_gather_object(object)

# -- replace broadcast_object_list:enumerate
object_list[:] = _tpu_broadcast_object(object_list, from_process)

# -- file tests/test_xla_values.py
# -- create
"""Checks values across the processes of an XLA host, one for each device. Needs at least two devices."""

import faulthandler
import os
import traceback
import unittest
from fractions import Fraction

import torch
from torch.utils.data import DataLoader

from accelerate import Accelerator
from accelerate.utils import broadcast, broadcast_object_list, gather_object, is_torch_xla_available


if is_torch_xla_available():
    import torch_xla
    import torch_xla.debug.metrics as met


def run_process(index, check):
    faulthandler.dump_traceback_later(300, exit=True)
    try:
        accelerator = Accelerator()
        assert accelerator.num_processes > 1, "these tests need at least two XLA devices"
        check(accelerator, accelerator.process_index, accelerator.num_processes)
        accelerator.wait_for_everyone()
    except Exception:
        # Dying stops the other processes. Raising would leave them in a collective.
        traceback.print_exc()
        os._exit(1)


def on_all_processes(check):
    torch_xla.launch(run_process, args=(check,), start_method="fork")


@unittest.skipUnless(is_torch_xla_available(), "needs torch_xla")
class XlaValuesTester(unittest.TestCase):
    @staticmethod
    def check_gather_object(accelerator, rank, world):
        def check(length):
            objects = [[Fraction(r, 3), (r, "x" * length * r)] for r in range(world)]
            gathered = gather_object(objects[rank])
            assert gathered == [item for items in objects for item in items], gathered

        check(5000)
        compiles = met.metric_data("CompileTime")[0]
        check(5001)
        assert met.metric_data("CompileTime")[0] == compiles, "a new size compiled"
        check(0)

    def test_gather_object(self):
        on_all_processes(self.check_gather_object)

    @staticmethod
    def check_broadcast_object_list(accelerator, rank, world):
        sent = [Fraction(1, 3), (1, 2), "x" * 5000]
        objects = list(sent) if rank == 1 else [None] * 3
        assert broadcast_object_list(objects, from_process=1) is objects
        assert objects == sent, objects

        # Only the source pickles this tensor, whose value needs every process.
        objects = [accelerator.reduce(torch.ones(1).to(accelerator.device), "sum") + rank]
        assert broadcast_object_list(objects, from_process=1)[0].tolist() == [world + 1]

    def test_broadcast_object_list(self):
        on_all_processes(self.check_broadcast_object_list)
