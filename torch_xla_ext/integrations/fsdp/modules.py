"""FSDP2 (`fully_shard`) on XLA.

torch still decides when a module is gathered, freed and reduced. These patches replace how, since
its own way rests on storages that can be resized, and on views that cost no memory.
`unit` is torch's FSDPParamGroup, and `param` its FSDPParam.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.utils import _to_kwargs
from torch.utils import _pytree as pytree

from torch_xla_ext._compat import autograd, tensors, xla
from torch_xla_ext.device import moving, when
from torch_xla_ext.device.discovery import is_xlax_job
from torch_xla_ext.integrations.dtensor import alike
from torch_xla_ext.integrations.fsdp import collectives
from torch_xla_ext.integrations.fsdp.gathered import Gathered, ViewWatch
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank

_FSDP = "torch.distributed.fsdp._fully_shard"
_UNIT, _PARAM = "_fsdp_param_group:FSDPParamGroup", "_fsdp_param:FSDPParam"
_SHARDS = "Keeps an XLA shard as a tensor of its own. As a view it would take twice the memory"
_GATHERS = "Gathers and frees XLA parameters, and the views of them that autograd has saved"


def _patch(target: str, why: str, parameters: str = "", names: str = "") -> Any:
    return patch(f"{_FSDP}.{target}", when.FIRST_GROUP, why, parameters, names, on_import=True)


def _on_xla(replacement: Original) -> Original:
    """For a method of an object that has a `device`."""

    @functools.wraps(replacement)
    def choose(original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if owner.device.type != "xla":
            return original(owner, *args, **kwargs)
        return replacement(original, owner, *args, **kwargs)

    return choose


@_patch("_fsdp_init:_init_default_fully_shard_mesh", 'In an xlax job the default mesh is "xla"')
def _default_mesh(original: Original) -> Any:
    return init_device_mesh("xla", (dist.get_world_size(),)) if is_xlax_job() else original()


@_patch(
    "_fsdp_init:_move_states_to_device",
    "Moves a module's buffers to XLA. Assigning to `.data` can move only a Parameter there",
    "params buffers device",
)
def _move(original: Original, params: Any, buffers: Any, device: torch.device) -> None:
    for buffer in buffers if device.type == "xla" else ():
        if buffer.is_cpu and not tensors.has_own_dispatch(buffer):
            moving.move(buffer, buffer.to(device))
    original(params, buffers, device)


@_patch(
    f"{_PARAM}._init_sharded_param",
    _SHARDS,
    "self param device shard_placement_fn",
    "offload_to_cpu _sharded_param_data sharded_size padded_sharded_param_size _orig_size",
)
@_on_xla
def _shard(original: Original, fsdp_param: Any, param: torch.Tensor, *args: Any) -> None:
    if fsdp_param.offload_to_cpu:
        raise NotImplementedError(
            "fully_shard does not support offload_policy=CPUOffloadPolicy() on XLA. Leave it out, "
            "and save memory with more ranks, mixed precision or activation checkpointing."
        )
    _refuse_extensions(autograd.local(param))
    original(fsdp_param, param, *args)
    shard = fsdp_param._sharded_local_tensor.detach().clone()
    if not shard.numel():
        shard = shard.new_zeros(fsdp_param.sharded_size)
    fsdp_param.sharded_param._local_tensor, fsdp_param._sharded_param_data = shard, None


def _refuse_extensions(tensor: torch.Tensor) -> None:
    if hasattr(tensor, "fsdp_pre_all_gather"):
        raise NotImplementedError(
            f"fully_shard does not support the fsdp_pre_all_gather of {type(tensor).__name__} on "
            "XLA. Use plain parameters, and a MixedPrecisionPolicy to gather them in fewer bits."
        )


@_patch(f"{_UNIT}.__init__", "Launches the sharding of each module, which frees its whole values")
def _start(original: Original, unit: Any, params: list[Any], *args: Any) -> None:
    original(unit, params, *args)
    if unit.device.type == "xla":
        unit._all_gather_output = None
        if any(map(xla.holds, params)):
            current_rank().scheduler.flush()


@_patch(f"{_PARAM}.reset_sharded_param", _SHARDS, "self", "_module_info _sharding_spec")
@_on_xla
def _reset(original: Original, param: Any) -> None:
    param.sharded_param = getattr(param._module_info.module, param._module_info.param_name)
    param._sharding_spec = param.sharded_param._spec
    _refuse_extensions(param._sharded_local_tensor)


@_patch(
    "_fsdp_state:FSDPState._root_pre_forward",
    "Moves the model's inputs to the XLA device, as torch does to a GPU",
    "self module args kwargs",
    "iter_forward_root _device",
)
def _move_inputs(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    was_idle = state._state_ctx.iter_forward_root is None
    args, kwargs = original(state, module, args, kwargs)
    if was_idle and state._device.type == "xla" and (args or kwargs):
        (args,), (kwargs,) = _to_kwargs(args, kwargs, state._device, False)
    return args, kwargs


@_patch(f"{_UNIT}.pre_forward", _GATHERS, "self module args kwargs", "unshard wait_for_unshard")
@_on_xla
def _pre_forward(original: Original, unit: Any, module: Any, args: Any, kwargs: Any) -> Any:
    # Within one graph, nothing else keeps the compiler from gathering all modules at its start.
    if unit.is_sharded and current_rank().scheduler.traces_alike():
        inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        _gather(unit, [autograd.local(x) for x in inputs if xla.holds(x) and x.requires_grad])
    result = original(unit, module, args, kwargs)
    if unit._reshard_after_forward and torch.is_grad_enabled():
        current_rank().part(ViewWatch).start(unit)
    return result


@_patch(f"{_UNIT}.post_forward", _GATHERS, "self module input output", "reshard")
@_on_xla
def _post_forward(original: Original, unit: Any, *args: Any) -> Any:
    current_rank().part(ViewWatch).stop(unit)
    return original(unit, *args)


@patch(
    "torch.autograd.graph:disable_saved_tensors_hooks",
    when.FIRST_GROUP,
    "Sets aside the hooks with which FSDP2 on XLA sees saved views, as `torch.func` allows none",
    "error_message",
)
def _without_hooks(original: Original, error_message: str) -> Iterator[None]:
    with current_rank().part(ViewWatch).paused():
        yield from original(error_message)


@_patch(f"{_UNIT}.unshard", _GATHERS, "self async_op", "foreach_all_gather")
@_on_xla
def _prefetch(original: Original, unit: Any, async_op: bool = False) -> None:
    """The device runs one program at a time, so a gather that starts early only takes memory."""


@_patch(f"{_UNIT}.wait_for_unshard", _GATHERS, "self", "init_unsharded_param _to_unsharded")
@_on_xla
def _unshard(original: Original, unit: Any) -> None:
    if not unit.is_unsharded:
        _gather(unit, [])


@torch.inference_mode(False)
@torch.no_grad()
def _gather(unit: Any, after: Sequence[torch.Tensor]) -> None:
    params = unit.fsdp_params
    alike.require_even(*(param._sharding_spec for param in params))
    group, from_kept = unit._all_gather_process_group, unit.is_sharded_post_forward
    wholes = collectives.all_gather(params, group, unit._all_gather_comm, from_kept, after)
    for param, whole in zip(params, wholes, strict=True):
        if hasattr(param, "_unsharded_param"):
            param.xlax_gathered.fill(whole)
            continue
        param.xlax_gathered = Gathered(whole)
        value = DTensor(whole, param._tp_spec, requires_grad=False) if param.is_dtensor else whole
        param._unsharded_param = torch.nn.Parameter(value, param.sharded_param.requires_grad)
        param.xlax_gathered.add_view(autograd.local(param._unsharded_param))
    unit._to_unsharded()


@_patch(f"{_PARAM}.free_unsharded_param", _GATHERS, "self", "free_storage")
@_on_xla
def _free(original: Original, param: Any) -> None:
    param.xlax_gathered.free()
    param._sharded_post_forward_param_data = None


@_patch(f"{_PARAM}.to_sharded_post_forward", _GATHERS, "self", "_sharded_post_forward_param_data")
@_on_xla
def _keep_part(original: Original, param: Any) -> None:
    kept = collectives.part_to_keep(param, param.xlax_gathered.base)
    param.to_sharded()
    param._sharded_post_forward_param_data = kept
    param.sharded_state = type(param.sharded_state).SHARDED_POST_FORWARD


@_patch(
    "_fsdp_collectives:foreach_reduce",
    "Reduces XLA gradients into tensors of their own, where torch makes views of one buffer",
    "fsdp_params unsharded_grads reduce_scatter_group reduce_scatter_stream reduce_scatter_comm "
    "orig_dtype reduce_dtype device gradient_divide_factor all_reduce_group all_reduce_stream "
    "all_reduce_grads partial_reduce_output all_reduce_hook force_sum_reduction_for_comms",
    "_get_gradient_divide_factors",
)
def _reduce(original: Original, *args: Any) -> Any:
    params, gradients, group, _, collective, orig_dtype, dtype, device, factor, *rest = args
    replicas, _, across_replicas, earlier, hook, only_sums = rest
    if device.type != "xla":
        return original(*args)
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import _get_gradient_divide_factors

    alike.require_even(*(param._sharding_spec for param in params))
    dtype = dtype or gradients[0].dtype
    before, after, scatter_op, replicas_op = _get_gradient_divide_factors(
        group, replicas, dtype, device.type, factor, only_sums
    )
    flat = collectives.reduce_scatter(
        params, gradients, group, collective, scatter_op, dtype, before
    )
    no_events = (None,) * 5  # Nor buffers to keep alive for them.
    if replicas is not None:
        flat = flat if earlier is None else flat + earlier
        if not across_replicas:
            return *no_events, flat
        dist.all_reduce(flat, replicas_op, replicas)
    if hook is not None:
        hook(flat)
    collectives.accumulate(params, (flat / after if after else flat).to(orig_dtype or dtype))
    return *no_events, None
