"""Makes DTensor and functionalization, which gives XLA tensors their views, work together.

Functionalization must run below DTensor, on the shards, and never above it. torch has it the other
way round: it is off while DTensor handles an operator, and a plain XLA operand turns it on before
DTensor is reached. So a DTensor on XLA carries a dispatch key of its own, which comes first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext._compat.autograd import is_real
from torch_xla_ext.device import when
from torch_xla_ext.integrations.dtensor import alike, elementwise
from torch_xla_ext.patching.installers import rebind, wrap
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank

_FUNCTIONALIZE = autograd.DispatchKey.Functionalize
# Python cannot add a dispatch key, and a mode or `__torch_function__` never sees the operators that
# C++ calls, as in a backward pass. torch reserves this key for a package that no longer exists.
_KEY_NAME = "DeferredInit"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_LOSS_PARALLEL = (
    "nll_loss_forward",
    "nll_loss2d_forward",
    "nll_loss_backward",
    "nll_loss2d_backward",
)

# Kernels that run above autograd for DTensors on XLA.
KERNELS: dict[Any, Callable[..., Any]] = {}


class _Key:
    """Registers the key's kernels when the first DTensor needs them."""

    def __init__(self) -> None:
        self._libraries: dict[str, torch.library.Library] = {}
        self._covered: set[Any] = set()

    def open(self) -> None:
        if self._libraries:
            return
        if not xla.functionalizes():
            raise RuntimeError(
                "DTensor needs views that follow their base, and with "
                "XLA_DISABLE_FUNCTIONALIZATION set, each sync() cuts them off. Unset the variable."
            )
        self._library("_").fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        dispatcher = DTensor._op_dispatcher
        rules = dispatcher.sharding_propagator
        for operator in [
            *(*KERNELS, *rules.op_strategy_funcs, *rules.op_to_rules),
            *dispatcher._custom_op_handlers,
            *(getattr(torch.ops.aten, name).default for name in _LOSS_PARALLEL),
        ]:
            self.cover(operator)

    def cover(self, operator: Any) -> None:
        """Only an operator that takes several tensors can meet a plain one."""
        if not self._libraries or operator in self._covered:
            return
        self._covered.add(operator)
        types = [str(argument.type) for argument in operator._schema.arguments]
        if sum(("Tensor" in type) + ("List[" in type and "Tensor" in type) for type in types) < 2:
            return
        places = [i for i, type in enumerate(types) if type == "Tensor"]
        is_elementwise = operator in elementwise.OPERATORS

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_elementwise and (shards := elementwise.shards(args)):
                with autograd.below_autograd(), autograd.set_excluded(_FUNCTIONALIZE, False):
                    return elementwise.joined(args[0], operator(*shards, **kwargs))
            if operator in KERNELS:
                return KERNELS[operator](*args, **kwargs)
            if all(isinstance(args[i], torch.Tensor) for i in places if i < len(args)):
                rest = keys.remove(_KEY).remove(_FUNCTIONALIZE)
                return operator.redispatch(rest, *args, **kwargs)
            # A wrapped scalar arrives as a number, which only a fresh call wraps again.
            with autograd.set_excluded(_KEY, True), autograd.set_excluded(_FUNCTIONALIZE, True):
                return operator(*args, **kwargs)

        self._library(operator.namespace).impl(operator, kernel, _KEY_NAME, with_keyset=True)

    def _library(self, namespace: str) -> torch.library.Library:
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        return self._libraries[namespace]


_key = _Key()


@patch(
    "torch:Tensor._make_dtensor",
    when.FIRST_GROUP,
    "Gives a DTensor on XLA a dispatch key whose kernels keep a plain operand from unwrapping it",
    how=rebind,
)
def _make(
    original: Original, cls: Any, shape: Any, strides: Any, local: torch.Tensor, grad: bool
) -> Any:
    if not (xla.holds(local) and is_real(local)):
        return original(cls, shape, strides, local, grad)
    _key.open()
    return torch.Tensor._make_wrapper_subclass(
        cls,
        shape,
        strides,
        dtype=local.dtype,
        device=local.device,
        requires_grad=grad,
        _extra_dispatch_keys=torch._C.DispatchKeySet(_KEY),
    )


def _new(original: Original, dtensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    return original(dtensor._local_tensor if xla.holds(dtensor) else dtensor, *args, **kwargs)


for _name in ("new", "new_tensor"):
    patch(
        f"torch.distributed.tensor:DTensor.{_name}",
        when.FIRST_GROUP,
        "It would take that dispatch key for the name of a device",
        how=wrap,
    )(_new)


def _add_rule(original: Original, rules: Any, op_overload: Any, *args: Any, **kwargs: Any) -> None:
    original(rules, op_overload, *args, **kwargs)
    _key.cover(op_overload)


for _name in ("register_op_strategy", "register_sharding_prop_rule"):
    patch(
        f"torch.distributed.tensor._sharding_prop:ShardingPropagator.{_name}",
        when.FIRST_GROUP,
        "Gives that dispatch key a kernel for an operator whose sharding rule comes later",
        "self op_overload",
    )(_add_rule)


def _dtensors(args: Any, kwargs: dict[str, Any]) -> list[DTensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, DTensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, DTensor)]
    return found


@patch(
    "torch.distributed.tensor._dispatch:OpDispatcher.dispatch",
    when.FIRST_GROUP,
    "Turns functionalization back on for XLA shards, which have no views without it",
    "self op_call args kwargs",
)
def _dispatch(original: Original, dispatcher: Any, op_call: Any, args: Any, kwargs: Any) -> Any:
    dtensors = _dtensors(args, kwargs)
    if not dtensors or not is_real(dtensors[0]._local_tensor):
        return original(dispatcher, op_call, args, kwargs)
    # By its mesh, since a shard on the meta device or the CPU may be about to move.
    if dtensors[0]._spec.mesh.device_type != "xla":
        return original(dispatcher, op_call, args, kwargs)
    if current_rank().scheduler.traces_alike():
        alike.require_even(*(dtensor._spec for dtensor in dtensors))
    with autograd.set_excluded(_FUNCTIONALIZE, False), autograd.set_excluded(_KEY, False):
        return original(dispatcher, op_call, args, kwargs)
