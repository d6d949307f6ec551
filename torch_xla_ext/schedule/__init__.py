"""When a program runs: at once and alone, or as part of the traced graph."""

# First: its import loads our corrections, which must find no module of this package half loaded.
import torch_xla  # noqa: F401
