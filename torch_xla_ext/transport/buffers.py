"""The flat CPU tensors that the host route sends and receives."""

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.transport.transfer import Tensors, store


def flatten(tensors: Tensors) -> torch.Tensor:
    """The tensors end to end on the CPU. For one dense CPU tensor this is a view of it."""
    tensors = xla.download(tensors) if xla.holds(tensors[0]) else tensors
    parts = [tensor.detach().resolve_neg().contiguous().view(-1) for tensor in tensors]
    flat = parts[0] if len(parts) == 1 else torch.cat(parts)
    return flat.as_strided((flat.numel(),), (1,))  # A single element may have any stride.


def fill(targets: Tensors, flat: torch.Tensor) -> None:
    """Cut a flat CPU tensor into the targets."""
    parts = flat.split([target.numel() for target in targets])
    values = [part.view(target.shape) for part, target in zip(parts, targets, strict=True)]
    if xla.holds(targets[0]):
        values = [xla.upload(value, targets[0].device) for value in values]
        # A receive's future does this on a thread of its own.
        with current_rank(targets[0].device).scheduler.launching:
            store(targets, values)
    elif len(targets) > 1 or flat.data_ptr() != targets[0].data_ptr():  # Else Gloo wrote in place.
        store(targets, values)


def room_for(targets: Tensors) -> torch.Tensor:
    """A flat CPU tensor to receive into: the target itself if that is possible."""
    first = targets[0]
    if len(targets) == 1 and first.is_cpu and first.is_contiguous() and not first.is_neg():
        return flatten(targets)
    return torch.empty(sum(target.numel() for target in targets), dtype=first.dtype, device="cpu")


def raw(flat: torch.Tensor) -> torch.Tensor:
    """As bytes, which Gloo can move whatever the dtype."""
    return flat.view(torch.uint8)
