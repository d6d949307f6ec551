"""Moves tensors between ranks, on the device (HLO) or on the host (Gloo)."""

# First: its import loads our corrections, which must find no module of this package half loaded.
import torch_xla  # noqa: F401
