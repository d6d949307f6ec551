"""All that uses private names of torch_xla 2.9: aliases, and hooks into its reads and launches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu
from torch_xla.distributed import xla_backend
from torch_xla.experimental import plugins

from torch_xla_ext._compat import c10d

_C = torch_xla._XLAC

runtime_started: Callable[[], bool] = _C._xla_runtime_is_initialized
computation_from_proto = _C._xla_op_computation_from_module_proto
graph_hash: Callable[[list[torch.Tensor]], bytes] = _C._get_graph_hash
run_compiled: Callable[[bytes, list[torch.Tensor]], list[torch.Tensor]] = _C._run_cached_graph
# For tensors that are not pending. It waits without the GIL, and `before_reads` does not see it.
download_launched: Callable[[list[torch.Tensor]], list[torch.Tensor]] = _C._xla_get_cpu_tensors
may_execute: Callable[[], bool] = _C._get_allow_execution  # False in a `full_graph` step.
four_argument_new_group = xla_backend.new_xla_process_group


def holds(tensor: Any) -> bool:
    """Whether it is an XLA tensor. torch's stubs lack the attribute."""
    return bool(tensor.is_xla)


def present_device() -> str | None:
    """The accelerator that torch_xla would choose if PJRT_DEVICE were unset."""
    if torch_xla._found_libtpu and tpu.num_available_chips() > 0:
        return "TPU"
    return "NEURON" if torch_xla._found_libneuronxla else None


def start_replica(local_rank: int, local_world_size: int) -> None:
    """Start the runtime as one of several replicas, as `torch_xla.launch` does in each process."""
    pjrt.initialize_multiprocess(local_rank, local_world_size)
    xr._WORLD_SIZE = None  # If it was asked earlier, it cached 1.
    xr._init_world_size_ordinal()


def is_replica() -> bool:
    return runtime_started() and _C._xla_get_replication_devices_count() > 0


def element_type(tensor: torch.Tensor) -> str:
    """The XLA type that holds this tensor, or would hold it. Settings like XLA_USE_BF16 count."""
    return str(_C._xla_op_tensor_shape(tensor, "")["type"])


def placeholder(type: str, dims: tuple[int, ...]) -> torch.Tensor:
    """A tensor to trace with. It has no buffer, so executing anything on it crashes."""
    return _C._xla_create_placeholder_tensor({"type": type, "sizes": dims})


def call(name: str, computation: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return _C._xla_user_computation(f"xla::{name}", inputs, computation)


def parameter_order(inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> list[int]:
    """Which of the inputs each parameter of the outputs' graph is."""
    position = {_C._xla_get_tensor_id(tensor): i for i, tensor in enumerate(inputs)}
    return [position[found] for found in _C._get_tensors_xla_device_data_node(outputs)[0]]


def compile_graph(outputs: list[torch.Tensor]) -> None:
    _C._xla_warm_up_cache(outputs, [])


def is_evicted(error: Exception) -> bool:
    """Whether `run_compiled` failed because torch_xla's cache dropped the program."""
    return "Failed to get computation by hash" in str(error)


@contextlib.contextmanager
def lazy_mode() -> Iterator[None]:
    eager = _C._get_use_eager_mode()
    _C._set_use_eager_mode(False)
    try:
        yield
    finally:
        _C._set_use_eager_mode(eager)


def is_eager() -> bool:
    return bool(_C._get_use_eager_mode())


def upload(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A tensor of device data. `.to()` would fold 0 and 1 into the graph, and fails on float8."""
    return _C._xla_tensors_from_aten([tensor], [str(device or torch_xla.device())])[0]


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """CPU tensors with these values, with one copy less than `.cpu()`."""
    return _C._xla_get_cpu_tensors(tensors)


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether the tensor's value is traced but not launched."""
    return bool(_C._check_tensor_need_materialization([tensor])[0])


def depends_on_call(tensors: Sequence[torch.Tensor], prefix: str) -> bool:
    """Whether the graph of these pending tensors has a `call` whose name starts like this."""
    return f"xla::{prefix}" in _C._get_xla_tensors_text(tensors)


def launch_live_tensors() -> None:
    """Launch the pending graph, without `sync()`'s step closures and new random seed."""
    device = _C._xla_get_default_device()
    _C._xla_sync_live_tensors(device, [], False)
    # Both would otherwise tie the next graph to this one. The token would run `xm` collectives
    # again, and the seed would make every step of a loop a new graph.
    _C._set_all_reduce_token(device, None)
    _C._xla_set_rng_seed(_C._xla_get_rng_seed(device), device)


def wait_for_device() -> None:
    _C._xla_wait_device_ops([])


def in_compiled_step() -> bool:
    """Whether `torch_xla.compile(f)` is tracing. Its `with` form leaves no mark."""
    return bool(_C._get_current_graph_name())


def dynamo_is_tracing() -> bool:
    """Whether the openxla backend of `torch.compile` is recording a graph to replay. Slow."""
    return c10d.called_from("torch_xla._dynamo.dynamo_bridge")


def before_reads(callback: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """Call back with the tensors before a read launches just the part of the graph they need."""

    def as_tensor(value: Any) -> torch.Tensor:
        """The dispatcher hands a kernel in Python a number in place of a wrapped scalar."""
        if isinstance(value, torch.Tensor):
            return value
        wide = {float: torch.float64, complex: torch.complex128}.get(type(value))
        return torch.tensor(value, dtype=wide, device="cpu")

    def to_copy(previous: Callable[..., Any], tensor: Any, **options: Any) -> Any:
        if (device := options.get("device")) and device.type == "cpu":
            callback([tensor])
            if isinstance(tensor, torch.Tensor) and holds(tensor):
                # `previous` would be entered with the GIL, which torch_xla then drops and, if the
                # tensor's program has failed, never takes back. That aborts the process.
                host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                torch.ops.aten._copy_from(tensor, host)
                layout = options.get("memory_format") or torch.preserve_format
                return host.to(options.get("dtype") or host.dtype, memory_format=layout)
        return previous(as_tensor(tensor), **options)

    def copy(previous: Callable[..., Any], target: Any, source: Any, *args: Any) -> Any:
        if target.is_cpu:
            callback([source])
            if isinstance(source, torch.Tensor) and holds(source):
                return target.copy_(to_copy(previous, source, device=target.device))
        return previous(target, as_tensor(source), *args)

    def get_cpu_tensors(tensors: Any) -> Any:
        callback(tensors)
        return download_launched(tensors)

    c10d.override_xla_kernel("aten::_to_copy", to_copy)
    c10d.override_xla_kernel("aten::copy_", copy)
    c10d.before_cpu_fallback(callback)  # `item()` and `bool()` are among those.
    _C._xla_get_cpu_tensors = get_cpu_tensors


def before_partial_launches(callback: Callable[[], None]) -> None:
    """Call back before `xm.save` or `torch.compile` launches a program ahead of the graph."""
    sync_multi = _C._xla_sync_multi

    def sync(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_pending, tensors)):
            callback()
        return sync_multi(tensors, *args, **kwargs)

    def replay(*args: Any) -> Any:
        callback()
        return run_compiled(*args)

    _C._xla_sync_multi, _C._run_cached_graph = sync, replay


def is_sharded(tensor: torch.Tensor) -> bool:
    return "devices=" in _C._get_xla_sharding_spec(tensor)


def spmd_all_gather(row: torch.Tensor) -> torch.Tensor:
    """Under SPMD, the CPU tensor that holds each device's row, which its process supplies."""
    from torch_xla.distributed import spmd

    count = xr.global_runtime_device_count()
    sharding = spmd.Mesh(list(range(count)), (count, 1)).get_op_sharding((0, 1))
    shards = [row[None]] * xr.addressable_runtime_device_count()
    return _C._global_tensor_from_cpu_shards(shards, sharding).cpu()


def _samples(*metrics: str) -> int:
    return sum((_C._xla_metric_data(name) or [0])[0] for name in metrics)


def execution_counts() -> tuple[int, int]:
    """How many programs were launched and how many finished, since the metrics were cleared."""
    finished = _samples("ExecuteTime", "EagerOpExecuteTime", "ExecuteReplicatedTime")
    lazy = sum(_C._xla_counter_value(n) or 0 for n in ("ExecuteComputation", "ExecuteReplicated"))
    return lazy + _samples("RunCachedGraphInputData"), finished


def abort_collectives(reason: str) -> None:
    """Free a stalled device, if its plugin offers a way. The TPU's does not."""
    plugin = plugins.default() if plugins.using_dynamic_plugins() else None
    if abort := getattr(plugin, "abort_collectives", None):
        abort(reason)
