"""Corrections to the operators behind `torch.nn` on XLA tensors."""

from torch_xla_ext.device.layers import (  # noqa: F401
    activations,
    convolutions,
    dropout,
    embeddings,
    losses,
    norms,
    originals,
    pooling,
    resizing,
)
