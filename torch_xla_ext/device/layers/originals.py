"""Gives back the parts of `torch.nn` that importing torch_xla replaces, for CPU tensors too."""

import pkgutil

from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import assign
from torch_xla_ext.patching.registry import patch

for _target, _original, _why in [
    (
        "torch.nn:GRU",
        "torch.nn.modules.rnn:GRU",
        "Is torch's own again. torch_xla's fails on the CPU, and may ignore `bidirectional`",
    ),
    (
        "torch.nn.utils:clip_grad_norm_",
        "torch.nn.utils.clip_grad:clip_grad_norm_",
        "Is torch's own again. torch_xla's overlooks a NaN, and fails on DTensors",
    ),
]:
    _value = pkgutil.resolve_name(_original)
    patch(_target, when.IMPORT_TORCH_XLA, _why, how=assign, taker=_value)(_value)
