"""Importing this makes accelerate, and so transformers' Trainer, use xlax on XLA devices."""

from torch_xla_ext.integrations import accelerate as _accelerate
from torch_xla_ext.integrations import transformers as _transformers
from torch_xla_ext.integrations.autoload import register as _register
from torch_xla_ext.utils.versions import require_supported_torch as _require_supported_torch

__all__: list[str] = []

if _accelerate.runs_on_xla():
    _require_supported_torch()
    _register()
    # Each waits for the import of its library.
    from torch_xla_ext.integrations import lm_eval, sentence_transformers, trl  # noqa: F401

    _accelerate.install()
    _transformers.install()
