"""Corrections to the operators behind `torch.nn` on XLA tensors."""
