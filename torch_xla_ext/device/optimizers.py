"""torch's optimizers on XLA: `fused=True` runs the plain update, which the compiler fuses.

The option stays in the groups, so a state dict moves between XLA and a GPU as it is.
"""

import pkgutil
from typing import Any

from torch import Tensor

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import Original, patch


def _gather_state(original: Original, optimizer: Any, group: dict[str, Any], *lists: Any) -> Any:
    """`fused` and `map_location` put the counters on the device, and the update reads each one."""
    if not any(map(xla.holds, group["params"])):
        return original(optimizer, group, *lists)
    for parameter in () if group.get("capturable") else group["params"]:
        state = optimizer.state.get(parameter, {})
        for name in ("step", "mu_product"):
            if getattr(state.get(name), "is_xla", False):
                state[name] = state[name].cpu()
    return original(optimizer, {**group, "fused": False}, *lists)


for _name in ("Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "SGD"):
    patch(
        f"torch.optim:{_name}._init_group",
        when.IMPORT_TORCH_XLA,
        "Takes `fused=True` for XLA parameters, and keeps their step counters on the host",
        "self group",
    )(_gather_state)


_PLAIN_UPDATES: dict[str, Original] = {}


def _update(
    original: Original,
    params: list[Tensor],
    grads: list[Tensor],
    *states: Any,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    **settings: Any,
) -> None:
    if not any(map(xla.holds, params)):
        original(params, grads, *states, grad_scale=grad_scale, found_inf=found_inf, **settings)
    # GradScaler leaves it to a fused optimizer to skip the step, and to unscale.
    elif found_inf is None or not found_inf.item():
        if grad_scale is not None:
            for gradient in grads:
                gradient.div_(grad_scale)
        plain = _PLAIN_UPDATES[original.__name__]
        plain(params, grads, *states, grad_scale=None, found_inf=None, **settings)


for _name in ("adagrad", "adam", "sgd"):
    _PLAIN_UPDATES[f"_fused_{_name}"] = pkgutil.resolve_name(
        f"torch.optim.{_name}:_single_tensor_{_name}"
    )
    patch(
        f"torch.optim.{_name}:_fused_{_name}",
        when.IMPORT_TORCH_XLA,
        "Runs the plain update for XLA parameters, for which torch has no fused kernels",
        "params grads",
    )(_update)
