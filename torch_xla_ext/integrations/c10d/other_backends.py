"""Refuses XLA tensors in a group of a C++ backend, such as Gloo.

torch's own operators would work on CPU copies and drop them. torch_xla's kernels for the functional
collectives ignore the group. Either way the tensors would come back unreduced, with no error.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from torch_xla_ext._compat import autograd, c10d, xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.kernels import xla_kernel
from torch_xla_ext.patching.registry import patch

_NAMES_THE_FIX = (
    "Refuses XLA tensors in a C++ backend such as Gloo, with an error that names the fix"
)


def _refuse(call: str, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f"{call} expected CPU tensors, got XLA tensors, which this group's backend would leave "
        'unchanged. Use init_process_group("xlax") or a group of that backend, or pass .cpu() and '
        "copy the result back."
    )


def check_group(call: str, group_name: str | None) -> None:
    """Groups that take XLA tensors are written in Python. `xm.all_reduce` names no group."""
    for group, name in c10d.world.pg_names.items():
        if name == group_name and type(group) is dist.ProcessGroup:
            _refuse(call)


for _operator in sorted(name for name in autograd.operator_names() if name.startswith("c10d::")):
    _name = _operator.removeprefix("c10d::")
    if (_name.endswith("_") or _name == "send") and "barrier" not in _name:
        patch(
            f"torch:ops.c10d.{_name}.default",
            when.IMPORT_TORCH_XLA,
            "Refuses XLA tensors in a C++ backend such as Gloo, which would fill only CPU copies",
            how=xla_kernel,
        )(functools.partial(_refuse, _name.strip("_")))


@patch(
    "torch.distributed.distributed_c10d:batch_isend_irecv",
    when.IMPORT_TORCH_XLA,
    _NAMES_THE_FIX,
    "p2p_op_list",
)
def _batch(original: Callable[..., Any], p2p_op_list: Any) -> Any:
    for op in p2p_op_list if isinstance(p2p_op_list, list) else ():
        if isinstance(op, dist.P2POp) and xla.holds(op.tensor):
            check_group("batch_isend_irecv", c10d.world.pg_names.get(op.group))
    return original(p2p_op_list)
