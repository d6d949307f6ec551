"""The private names of torch_xla."""

import functools
import inspect
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.runtime as xr
from torch_xla._internal import pjrt
from torch_xla._internal import tpu as tpu
from torch_xla.experimental import plugins

from torch_xla_ext._compat import _executor
from torch_xla_ext._compat.tensors import has_own_dispatch

_C = torch_xla._XLAC
_Tensors = Sequence[torch.Tensor]


def _stock(name: str) -> Any:
    """A function of the extension, whether or not one of our patches has replaced it yet."""
    return inspect.unwrap(getattr(_C, name))


found_libtpu, found_neuron = torch_xla._found_libtpu, torch_xla._found_libneuronxla
runtime_started: Callable[[], bool] = _C._xla_runtime_is_initialized
default_device: Callable[[], str] = _C._xla_get_default_device
local_devices: Callable[[], list[str]] = _C._xla_get_runtime_devices
set_default_device: Callable[[str], str] = _C._xla_set_default_device  # Of this thread.

computation_from_proto = _C._xla_op_computation_from_module_proto
tensor_id: Callable[[torch.Tensor], int] = _C._xla_get_tensor_id
held_as = _C._xla_op_tensor_shape
are_pending: Callable[[_Tensors], list[bool]] = _C._check_tensor_need_materialization
graph_hash: Callable[[_Tensors], bytes] = _C._get_graph_hash
graph_text: Callable[[_Tensors], str] = _C._get_xla_tensors_text
graph_module: Callable[[_Tensors], bytes] = _C._get_xla_tensors_hlo_proto
graph_parameters = _C._get_tensors_xla_device_data_node  # Their tensor ids, and their values.
compile_graph: Callable[[_Tensors, list[str]], None] = _C._xla_warm_up_cache
run_compiled: Callable[[bytes, _Tensors], list[torch.Tensor]] = _stock("_run_cached_graph")
export_graph = _C._get_stablehlo
run_exported: Callable[[bytes, _Tensors], list[torch.Tensor]] = _C._run_stablehlo
EVICTED = "Failed to get computation by hash"  # `run_compiled` says so if the cache dropped it.

sync_live_tensors: Callable[[str, list[str], bool], None] = _C._xla_sync_live_tensors
sync_tensors = _stock("_xla_sync_multi")
set_xm_token = _C._set_all_reduce_token  # The token that orders `xm` collectives.
get_seed, set_seed = _stock("_xla_get_rng_seed"), _stock("_xla_set_rng_seed")
rewind_seed = _stock("_get_base_seed_as_tensor")  # It also sets the running seed to the base seed.
optimization_barrier: Callable[[_Tensors], None] = _C._xla_optimization_barrier_  # In place.
replace_value = _C._replace_xla_tensor  # Unseen by autograd and by functionalization.
is_eager = _C._get_use_eager_mode
# False in a `full_graph` step.
may_execute, allow_execution = _C._get_allow_execution, _C._set_allow_execution
# Set while `torch_xla.compile(f)` traces. Its `with` form leaves it empty.
compiled_step_name: Callable[[], str] = _C._get_current_graph_name
metric, counter = _C._xla_metric_data, _C._xla_counter_value
increment_counter: Callable[[str, int], None] = _C._xla_increment_counter

# For tensors that are not pending. It waits without the GIL, and no patch sees it.
download_launched: Callable[[_Tensors], list[torch.Tensor]] = _stock("_xla_get_cpu_tensors")
wait_for_devices: Callable[[list[str]], None] = _stock("_xla_wait_device_ops")  # Or else for all.
wait_for_device: Callable[[], None] = functools.partial(wait_for_devices, [])
when_ready: Callable[[torch.Tensor, Callable[[], None]], None] = _C._on_ready_callback
NO_BUFFER = "placeholder data|has no shards|async operation is in flight"  # In its errors.
set_precision: Callable[[str], None] = _stock("_xla_set_mat_mul_precision")
precision: Callable[[], str] = _C._xla_get_mat_mul_precision
memory_info: Callable[[str], dict[str, int]] = _C._xla_memory_info
# Under SPMD: the global tensor of which each process supplies its devices' shards.
from_local_shards = _C._global_tensor_from_cpu_shards
# Changes the sharding within the graph. `mark_sharding` refuses data that is sharded.
reshard = _C._xla_annotate_custom_sharding


# Whether it is an XLA tensor. torch's stubs lack the attribute.
holds: Callable[[Any], bool] = operator.attrgetter("is_xla")
# A count that changes whenever anything is traced.
tensors_made: Callable[[], int | None] = functools.partial(counter, "CreateXlaTensor")


@functools.cache
def functionalizes() -> bool:
    """If not, launching a view's value cuts it off from its base."""
    text = os.environ.get("XLA_DISABLE_FUNCTIONALIZATION", "0")
    return not (text == "true" or (text.isdecimal() and int(text)))


def has_value(tensor: torch.Tensor) -> bool:
    """Whether torch_xla itself holds the tensor, which a fake tensor or a wrapper only claims."""
    if not holds(tensor) or has_own_dispatch(tensor):
        return False
    return torch._is_functional_tensor(tensor) or not functionalizes()


def start_replica(local_rank: int, local_world_size: int) -> None:
    """Start the runtime as one of several replicas, as `torch_xla.launch` does in each process."""
    pjrt.initialize_multiprocess(local_rank, local_world_size)
    xr._WORLD_SIZE = None  # If it was asked earlier, it cached 1.
    xr._init_world_size_ordinal()


# Start it with one device and no peers. On a TPU, a plain first use would open all chips.
start_alone: Callable[[], None] = pjrt.initialize_singleprocess


def real_device() -> str:
    """The thread's default device, by a name such as "TPU:5"."""
    return str(_C._xla_real_devices([default_device()])[0])


def separate_devices(devices: Sequence[str], step_name: Callable[[], str]) -> None:
    """From now on, what torch_xla keeps for the process is that of the calling thread's device."""
    global compiled_step_name, tensors_made, wait_for_device
    _executor.separate_devices([_C._xla_get_device_ordinal(device) for device in devices])
    for device in devices:
        set_xm_token(device, None)  # No lock guards the map of tokens while it grows.
    compiled_step_name, tensors_made = step_name, _executor.tensors_made
    wait_for_device = lambda: wait_for_devices([real_device()])  # noqa: E731


def is_replica() -> bool:
    return runtime_started() and _C._xla_get_replication_devices_count() > 0


def element_type(tensor: torch.Tensor) -> str:
    """The XLA type that holds this tensor, or would hold it. Settings like XLA_USE_BF16 count."""
    return str(held_as(tensor, "")["type"])


@functools.cache
def type_of(dtype: torch.dtype) -> str:
    return element_type(torch.empty(0, dtype=dtype, device="cpu"))


def placeholder(type: str, dims: tuple[int, ...]) -> torch.Tensor:
    """A tensor to trace with. It has no buffer, so executing anything on it crashes."""
    return _C._xla_create_placeholder_tensor({"type": type, "sizes": dims})


def call(name: str, computation: Any, inputs: _Tensors) -> list[torch.Tensor]:
    return _C._xla_user_computation(f"xla::{name}", inputs, computation)


def upload(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A tensor of device data. `.to()` would fold 0 and 1 into the graph, and fails on float8."""
    return _C._xla_tensors_from_aten([tensor], [str(device or torch_xla.device())])[0]


def download(tensors: _Tensors) -> list[torch.Tensor]:
    """CPU tensors with these values, with one copy less than `.cpu()`."""
    return _C._xla_get_cpu_tensors(tensors)


def read(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU copy. Unlike `download`, it raises for a tensor that has no buffer."""
    # A replaced kernel would be entered with the GIL, which torch_xla then drops and, if the
    # tensor's program has failed, never takes back. That aborts the process.
    host = torch.empty(tensor.size(), dtype=tensor.dtype, device="cpu")
    try:
        torch.ops.aten._copy_from_and_resize.default(tensor, host)
    except ValueError as error:  # `.cpu()` gives the runtime's errors this type.
        raise error if isinstance(error, RuntimeError) else RuntimeError(*error.args) from None
    return host


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether the tensor's value is traced but not launched."""
    return are_pending([tensor])[0]


def is_sharded(tensor: torch.Tensor) -> bool:
    return "devices=" in _C._get_xla_sharding_spec(tensor)


def is_fsdp_shard(parameter: torch.Tensor) -> bool:
    """Whether it is this rank's part of a parameter of XlaFullyShardedDataParallel."""
    return bool(getattr(parameter, "_is_sharded", False))


def input_sharding(device_loader: Any) -> Any:
    """What an MpDeviceLoader was given. Under SPMD, Trainer sets it after the loader is made."""
    return device_loader._parallel_loader_kwargs.get("input_sharding")


def registered_devices() -> list[str]:
    return list(plugins._plugin_registry)


def plugin() -> Any:
    """The device's plugin object, or None for a device that is built in."""
    return plugins.default() if plugins.using_dynamic_plugins() else None
