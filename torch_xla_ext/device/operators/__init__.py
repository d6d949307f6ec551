"""Corrections to torch's tensor operators on XLA tensors."""
