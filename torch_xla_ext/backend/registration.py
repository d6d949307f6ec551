"""The `torch.backends` entry point. It runs in every `import torch`, so it loads nothing more."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext import _versions

NAME = "xlax"


def _create(*args: Any) -> dist.ProcessGroup:
    _versions.require_supported_torch()
    from torch_xla_ext.backend.creation import create_group

    return create_group(*args)


def _rendezvous(*args: Any, **kwargs: Any) -> Iterator[Any]:
    _versions.require_supported_torch()
    from torch_xla_ext.backend.rendezvous import rendezvous

    return iter([rendezvous(*args, **kwargs)])


@functools.cache
def register() -> None:
    # Under another torch these hooks may not fit. `import torch` must work all the same.
    if not dist.is_available():
        return
    if not _versions.supports_torch(torch.__version__):
        dist.Backend.register_backend(
            NAME, lambda *_: _versions.require_supported_torch(), devices=["cpu"]
        )
        return
    from torch_xla_ext._compat import c10d

    c10d.register_backend(NAME, _create)
    c10d.own_rendezvous(NAME, _rendezvous)
