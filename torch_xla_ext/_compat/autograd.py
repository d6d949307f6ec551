"""The private names of torch's tensors, dispatcher and autograd engine."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch

# Writes in this context leave autograd and version counters alone, as NCCL's do.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
# Writes to these tensors in this context do not count against the graphs that saved them.
versions_kept = torch.autograd._unsafe_preserve_version_counter
backward_pass: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside of one.
after_backward = torch.autograd.Variable._execution_engine.queue_callback
run_backward = torch.autograd.Variable._execution_engine.run_backward
# Like any use of the engine, it makes the engine anew after a fork. It starts no thread.
touch_engine = torch.autograd.Variable._execution_engine.is_checkpoint_valid
NO_THREAD = "device_ready_queues_"  # In its error for a device that it has no thread for.
operator_names = torch._C._dispatch_get_all_op_names
DispatchKey = torch._C.DispatchKey
without_dispatch_modes = _python_dispatch._disable_current_modes
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
profiler_event = torch._C._profiler._RecordFunctionFast
without_torch_function = torch._C.DisableTorchFunction
set_excluded = torch._C._SetExcludeDispatchKeyGuard
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_id  # Views share it.  # type: ignore[attr-defined]
# Makes a tensor's value that of its storage, which its views take at their next use.
commit_to_views = torch._functionalize_commit_update
_sync: Callable[[torch.Tensor], None] = torch._functionalize_sync
# Those of `saved_tensors_hooks`, without its context.
push_saving_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saving_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
saving_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
# For a tensor from a weak reference, which C++ alone may have kept alive.
own_from_python: Callable[[torch.Tensor], None] = torch.Tensor._fix_weakref  # type: ignore[attr-defined]
DDP_IGNORED_ATTRIBUTE = "_ddp_params_and_buffers_to_ignore"


def is_real(tensor: torch.Tensor) -> bool:
    """False for the fake tensors that `torch.compile` traces with."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


# Inside `torch.func.grad`, `vmap` and their like.
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


def in_backward() -> bool:
    return backward_pass() != -1


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, which is no view of it, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def unwrapped(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a wrapper subclass such as DTensor holds, or else the tensor itself."""
    if not _python_dispatch.is_traceable_wrapper_subclass(tensor):
        return [tensor]
    names = tensor.__tensor_flatten__()[0]
    return [part for name in names for part in unwrapped(getattr(tensor, name))]


def version(tensor: torch.Tensor) -> int:
    """A number that changes whenever the tensor is written in place."""
    return tensor._version


def sync_view(tensor: torch.Tensor) -> None:
    """Bring a view up to date with writes to its base."""
    if torch._is_functional_tensor(tensor):
        _sync(tensor)


def give_value(target: torch.Tensor, value: torch.Tensor) -> bool:
    """What `copy_` does beneath autograd, without a copy. False if the two are not alike enough."""
    if not (is_functional(target) and is_functional(value) and target.dtype == value.dtype):
        return False
    torch._functionalize_replace(target, torch._from_functional_tensor(value))
    commit_to_views(target)
    _sync(target)
    return True


# A kernel for the XLA key gets the tensors that lie inside functionalization's wrappers.
is_functional: Callable[[torch.Tensor], bool] = torch._is_functional_tensor
to_functional: Callable[[torch.Tensor], torch.Tensor] = torch._to_functional_tensor


def from_functional(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor beneath functionalization. A write gives the outer tensor a new one."""
    sync_view(tensor)
    return torch._from_functional_tensor(tensor) if is_functional(tensor) else tensor


def decomposition(operator: Any) -> Callable[..., Any]:
    """torch's own definition of an operator by simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table[operator]


is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
AUTOCAST_XLA = torch._C._dispatch_key_parse("AutocastXLA")


def arguments(operator: Any) -> list[tuple[str, str]]:
    """The names and types of an overload's arguments, without those that take its results."""
    return [(each.name, str(each.type)) for each in operator._schema.arguments if not each.is_out]


def outputs(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.is_out]


def signature(operator: Any) -> str:
    """An overload's schema without its name."""
    return "".join(str(operator._schema).partition("(")[1:])


def generic_kernel(operator: Any) -> Callable[..., Any]:
    return functools.partial(operator._op_dk, DispatchKey.CompositeExplicitAutograd)


def recording_kernel(operator: Any) -> Callable[..., Any]:
    """The kernel that records an overload's gradient on any device, and then calls the device's."""
    return functools.partial(operator._op_dk, DispatchKey.Autograd)
