"""Steers the connectors, which turn the arguments of Trainer and Fabric into a strategy.

Lightning's own XLA strategy makes no process group. So a job on XLA devices gets the strategy that
it would get on GPUs, extended for XLA. Lightning's registries cannot do this: they only name
choices, while "auto" and a script's own `DDPStrategy` must work too.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.runtime as xr

from torch_xla_ext.bootstrap import chips
from torch_xla_ext.integrations.lightning import ranks, strategies
from torch_xla_ext.integrations.lightning.packages import patch, resolve
from torch_xla_ext.patching.installers import replaced
from torch_xla_ext.patching.registry import Original

_TRAINER = "{trainer}.trainer.connectors.accelerator_connector:_AcceleratorConnector"
_FABRIC = "{fabric}.connector:_Connector"


def _wants_xla(*_: Any, accelerator: Any = "auto", **__: Any) -> bool:
    return accelerator in ("auto", "tpu") and ranks.has_xla_device()


def _for_both(method: str, *fields: str) -> Callable[..., Any]:
    def declare(replacement: Original) -> Original:
        for connector in (_TRAINER, _FABRIC):
            target, feature = f"{connector}.{method}", f"{connector}.__init__"
            patch(target, *fields, feature=feature, concerns=_wants_xla)(replacement)
        return replacement

    return declare


def _is_fabric(connector: Any) -> bool:
    return isinstance(connector, resolve(_FABRIC, connector))


def _stock(connector: Any, name: str) -> Any:
    """A name from the package of Trainer or of Fabric, whichever the connector serves."""
    return resolve(f"{'{fabric}' if _is_fabric(connector) else '{trainer}'}.{name}", connector)


def _is_ours(connector: Any) -> bool:
    flag = connector._accelerator_flag
    is_xla = flag == "tpu" or isinstance(flag, _stock(connector, "accelerators:XLAAccelerator"))
    return is_xla and ranks.has_xla_device()


@_for_both("_choose_auto_accelerator", "Chooses the XLA accelerator on any XLA device but `CPU`")
def _choose_accelerator(original: Callable[[], str]) -> str:
    return "tpu" if ranks.has_xla_device() else original()


def _choose_strategy(connector: Any, count: int) -> Any:
    """The name or the object of one of Lightning's strategies that can be extended."""
    flag = connector._strategy_flag
    if flag in ("auto", "xla"):
        if count == connector._num_nodes_flag == 1:
            return _stock(connector, "strategies:SingleDeviceStrategy")(strategies.DEVICE)
        in_notebook = resolve("{fabric}.utilities.imports:_IS_INTERACTIVE", connector)
        return "ddp_fork" if in_notebook else "ddp"
    if isinstance(flag, str):
        fits = flag.startswith("ddp")
    else:
        ddp, other = (_stock(connector, f"strategies:{n}Strategy") for n in ("DDP", "DeepSpeed"))
        fits = isinstance(flag, ddp) and not isinstance(flag, other)
    if not fits:
        raise ValueError(
            'With xlax, the strategy on XLA devices must be "auto", "ddp" or another form of '
            f"DDPStrategy, but it is {flag if isinstance(flag, str) else type(flag).__name__!r}. "
            'Leave it out, or pass accelerator="cpu" to run without XLA.'
        )
    return flag


@_for_both(
    "_set_parallel_devices_and_init_accelerator",
    "On XLA devices, counts them and chooses the strategy that GPUs would get",
    "self",
    "_accelerator_flag _devices_flag _parallel_devices accelerator",
)
def _choose_devices(original: Original, self: Any) -> None:
    if not _is_ours(self):
        return original(self)
    if xr.is_spmd():
        raise ValueError(
            "With xlax, Lightning runs one process for each device, but SPMD is on. Leave out "
            "xr.use_spmd(), and unset XLA_USE_SPMD."
        )
    count = self._devices_flag = ranks.count_on_host(self._devices_flag)
    if count > 1:
        chips.check_count(count)
        ranks.require_processes(count * self._num_nodes_flag)
    self._strategy_flag = _choose_strategy(self, count)
    self._parallel_devices = [torch.device("xla", index) for index in range(count)]
    flag = self._accelerator_flag
    self.accelerator = _stock(self, "accelerators:XLAAccelerator")() if flag == "tpu" else flag


@_for_both(
    "_check_and_init_precision",
    "Makes `bf16-mixed` autocast on the XLA device, and not on CUDA",
    "self",
    "MixedPrecision",
)
def _choose_precision(original: Original, self: Any) -> Any:
    if not _is_ours(self):
        return original(self)
    flag = "_precision_input" if _is_fabric(self) else "_precision_flag"
    if getattr(self, flag) == "16-mixed":
        warnings.warn(
            'XLA devices have no gradient scaler for precision="16-mixed", so "bf16-mixed" is '
            "used in its place.",
            stacklevel=1,
        )
        setattr(self, flag, "bf16-mixed")
    precision = original(self)
    if isinstance(precision, _stock(self, "plugins:MixedPrecision")):
        if precision.scaler is not None:
            raise ValueError(
                "XLA devices have no gradient scaler, but the MixedPrecision plugin has one. Pass "
                'precision="bf16-mixed" in its place.'
            )
        precision.device = "xla"
    return precision


@_for_both(
    "_lazy_init_strategy",
    "Gives the strategy a subclass for xlax: its process group, the ends of its steps, its "
    "checkpoints. Hides `accelerator` from the check that would refuse that strategy",
    "self",
    "accelerator strategy XLAAccelerator _configure_launcher",
)
def _finish_strategy(original: Original, self: Any) -> None:
    if not _is_ours(self):
        return original(self)
    is_ddp = isinstance(self.strategy, _stock(self, "strategies:DDPStrategy"))
    if _is_fabric(self):
        (strategies.FabricDistributed if is_ddp else strategies.FabricAlone).extend(self.strategy)
    else:
        (strategies.TrainerDistributed if is_ddp else strategies.TrainerAlone).extend(self.strategy)
    # Lightning would refuse its XLA accelerator beside any strategy but its own.
    with replaced(self, "accelerator", None):
        original(self)
    self.strategy.accelerator = self.accelerator
    if not is_ddp and _is_fabric(self):  # With one device, Fabric needs no `launch()`.
        self.strategy.start()


_OVERRIDDEN = "Overridden in the strategy's subclass for xlax"
for _target, _connector in {
    "{trainer}.strategies.ddp:DDPStrategy._register_ddp_hooks": _TRAINER,
    "{fabric}.strategies.ddp:DDPStrategy._determine_ddp_device_ids": _FABRIC,
    "{fabric}.strategies.strategy:Strategy._convert_stateful_objects_in_state": _FABRIC,
}.items():
    patch(_target, _OVERRIDDEN, "self", feature=f"{_connector}.__init__", concerns=_wants_xla)(None)
