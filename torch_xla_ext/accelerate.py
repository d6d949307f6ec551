"""Importing this makes accelerate, and so transformers' Trainer, use xlax on XLA devices."""

from torch_xla_ext.integrations.accelerate import install as _install

__all__: list[str] = []

_install()
