"""What Lightning's DDPStrategy and SingleDeviceStrategy need in order to run on an XLA device.

torch_xla only traces until it is told that a step has ended. These end one before each batch, and
after each backward pass, optimizer step and evaluation step. Lightning then logs computed values,
and every step traces the same graphs. The ends that come by themselves would join an update to the
evaluation after it, and do not see a batch that another thread has loaded.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.lightning import checkpoints, ranks
from torch_xla_ext.integrations.lightning.packages import extended, patch, resolve
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.installers import replaced

DEVICE = torch.device("xla", 0)  # Each process sees one device.
_CPU = torch.device("cpu")


def _ends_step(name: str) -> Callable[..., Any]:
    """A method that calls Lightning's of this name, and then launches what has been traced."""

    def method(self: "XlaxStrategy", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.stock, name)(*args, **kwargs)
        torch_xla.sync()
        return result

    return method


class XlaxStrategy(abc.ABC):  # noqa: B024  An object can change class only within one base.
    """What all four kinds share."""

    _root = DEVICE
    optimizer_step = _ends_step("optimizer_step")

    @classmethod
    def extend(cls, strategy: Any) -> None:
        """In place, since the script may hold the object, and may have subclassed its class."""
        if not isinstance(strategy, cls):
            strategy.__class__ = extended(strategy.__class__, cls)

    @property
    def stock(self) -> Any:
        """This object with the methods that it had before it was extended."""
        return super()

    @property
    def root_device(self) -> torch.device:
        return self._root

    def setup_environment(self) -> None:
        self.start()
        self.stock.setup_environment()

    def start(self) -> None:
        ranks.start_alone()

    def on_host(self) -> contextlib.AbstractContextManager[None]:
        """Have Lightning exchange a flag between hosts, which need not wait for the device."""
        return replaced(self, "_root", _CPU)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        with self.on_host():
            return bool(self.stock.reduce_boolean_decision(decision, all))

    @contextlib.contextmanager
    def tensor_init_context(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Until the ranks have started, a tensor on the device would take it from them."""
        with (
            self.stock.tensor_init_context(*args, **kwargs),
            DEVICE if xla.runtime_started() else _CPU,
        ):
            yield


class _Distributed(XlaxStrategy):
    def start(self) -> None:
        strategy: Any = self
        if (backend := strategy.process_group_backend) not in (None, "xla", NAME):
            raise ValueError(
                f'On XLA devices process_group_backend must be "{NAME}" or left out, but it is '
                f'{backend!r}. To run without XLA, pass accelerator="cpu".'
            )
        strategy._process_group_backend = NAME
        ranks.join(strategy.cluster_environment, strategy.num_processes, strategy._timeout)


class TrainerAlone(XlaxStrategy):
    on_train_batch_start = _ends_step("on_train_batch_start")
    backward = _ends_step("backward")
    validation_step = _ends_step("validation_step")
    test_step = _ends_step("test_step")
    predict_step = _ends_step("predict_step")

    def save_checkpoint(self, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        if self.stock.is_global_zero:
            checkpoint = checkpoints.on_host(checkpoint)
        self.stock.save_checkpoint(checkpoint, *args, **kwargs)


class TrainerDistributed(_Distributed, TrainerAlone):
    def start(self) -> None:
        self.stock.set_world_ranks()
        super().start()

    def determine_ddp_device_ids(self) -> None:
        return None

    def _register_ddp_hooks(self) -> None:
        """Lightning registers them only on CUDA."""
        strategy: Any = self
        resolve("{trainer}.overrides.distributed:_register_ddp_comm_hook", self)(
            strategy.model,
            strategy._ddp_comm_state,
            strategy._ddp_comm_hook,
            strategy._ddp_comm_wrapper,
        )


class FabricAlone(XlaxStrategy):
    """It leaves `backward` alone, since Fabric would then refuse a plain `loss.backward()`."""

    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        torch_xla.sync()  # It reads the norm, which would compute the gradients twice.
        return self.stock.clip_gradients_norm(*args, **kwargs)

    def _convert_stateful_objects_in_state(self, *args: Any, **kwargs: Any) -> Any:
        state = self.stock._convert_stateful_objects_in_state(*args, **kwargs)
        return checkpoints.on_host(state) if self.stock.is_global_zero else state


class FabricDistributed(_Distributed, FabricAlone):
    def start(self) -> None:
        self.stock._set_world_ranks()
        super().start()

    def _determine_ddp_device_ids(self) -> None:
        return None


@patch(
    "{trainer}.loops.training_epoch_loop:_TrainingEpochLoop._broadcast_sigterm_tensor",
    "Sends the flag as a CPU tensor, so that a step need not wait for the one before it",
    "self",
    "root_device broadcast",
)
def _share_sigterm(original: Callable[..., None], self: Any) -> None:
    strategy = self.trainer.strategy
    with strategy.on_host() if isinstance(strategy, XlaxStrategy) else contextlib.nullcontext():
        original(self)
