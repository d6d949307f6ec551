"""Make broadcast on XLA behave as it does on GPUs

Inside a list, tuple or dict, from_process was dropped and the data came
from process 0. The result was also a new CPU tensor, and the argument
kept its old values.

Broadcast in place, on the device.
"""


# -- file src/accelerate/utils/operations.py
# -- replace _tpu_broadcast
def _tpu_broadcast(data, src=0):
    is_source = _tpu_is_source(src)

    @torch.no_grad()
    def _tpu_broadcast_one(tensor):
        if tensor.device.type != "xla":
            # As a pickle, which `XLA_USE_BF16` cannot round. A view would be pickled with all of its base.
            return tensor.copy_(_tpu_broadcast_object(tensor.clone(), src))
        # The other processes add zeros. `xm.collective_broadcast` multiplies by zero, which keeps a NaN.
        term = tensor.clone() if is_source else torch.zeros_like(tensor)
        # Between two steps, all processes run the same program.
        xm.mark_step()
        xm.all_reduce(xm.REDUCE_SUM, [term], pin_layout=False)
        xm.mark_step()
        return tensor.copy_(term)

    return recursively_apply(_tpu_broadcast_one, data, error_on_other_type=True)


# -- replace broadcast:_tpu_broadcast
return _tpu_broadcast(tensor, src=from_process)


# -- file tests/test_xla_values.py
# -- append XlaValuesTester
@staticmethod
def check_broadcast(accelerator, rank, world):
    def tensors_of(r):
        return [
            torch.tensor([1.5, -2.0] if r == 1 else [float("nan"), float("inf")]),
            torch.tensor(2**40 + r),
            torch.tensor([r == 1, r != 1]),
        ]

    for device in (accelerator.device, torch.device("cpu")):
        tensors = [tensor.to(device) for tensor in tensors_of(rank)]
        result = broadcast({"nested": tensors}, from_process=1)["nested"]
        for given, returned, expected in zip(tensors, result, tensors_of(1)):
            torch.testing.assert_close(returned.cpu(), expected, rtol=0, atol=0)
            assert returned is given and returned.device == device


def test_broadcast(self):
    on_all_processes(self.check_broadcast)
