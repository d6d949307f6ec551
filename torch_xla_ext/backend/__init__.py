"""The adapter between torch.distributed and the layers below."""

# First: its import loads our corrections, which must find no module of this package half loaded.
import torch_xla  # noqa: F401
