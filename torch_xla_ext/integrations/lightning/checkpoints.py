"""Brings a checkpoint to the host, so that a machine without XLA can load it."""

import copy
from typing import Any

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext.utils import trees


def _leaf_on_host(leaf: Any, _path: trees.Path) -> Any:
    if isinstance(leaf, torch.Tensor) and xla.holds(leaf):
        return leaf.detach().cpu()
    if isinstance(leaf, torch.nn.Module):  # `save_hyperparameters` keeps a module that it is given.
        return copy.deepcopy(leaf).cpu()
    return leaf


def on_host(checkpoint: Any) -> Any:
    return trees.rewrite(checkpoint, _leaf_on_host)
