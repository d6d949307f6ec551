"""Orders work within one graph, where the compiler would otherwise merge it or start it early."""

from collections.abc import Sequence

import torch

from torch_xla_ext._compat import xla


def hold_until(tensors: Sequence[torch.Tensor], earlier: Sequence[torch.Tensor]) -> None:
    """Make the compiler take `tensors` for new values, which exist only once `earlier` do.

    No value changes, but `tensors` are written in place. XLA:CPU drops barriers before it merges
    and schedules. So they also pass a select whose condition is false, though only at run time.
    """
    xla.optimization_barrier([*tensors, *earlier])
    never = xla.upload(torch.tensor(False, device="cpu"))
    for tensor in earlier:
        if tensor.numel():
            first = tensor.detach()[(0,) * tensor.dim()]
            never = never & (first != first)
    for tensor in tensors:
        tensor.masked_fill_(never, 0)
