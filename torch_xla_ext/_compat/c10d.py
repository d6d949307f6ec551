"""All that uses private names of torch 2.9: aliases and hooks. It must not import torch_xla."""

import datetime
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as _c10d

new_group = _c10d.new_group  # torch_xla replaces `dist.new_group`.
group_rank = _c10d._canonicalize_group_rank
set_group_timeout = _c10d._set_pg_timeout
FUNCTIONAL_COLLECTIVES = "_c10d_functional"  # A namespace of operators.

# Writes in this context leave autograd and version counters alone, as NCCL's do.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView


def sync_view(tensor: torch.Tensor) -> None:
    """Bring a view up to date with writes to its base."""
    if torch._is_functional_tensor(tensor):
        torch._sync(tensor)


def backward_pass() -> int | None:
    """The id of the backward pass that this thread is running."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def register_backend(name: str, create: Callable[..., Any]) -> None:
    """Register a backend so that torch sees a plugin only while it builds a group of that backend.

    Otherwise any plugin at all leaves a "cpu:gloo" group without its default backend.
    """
    dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "xla"])
    plugin = dist.Backend._plugins.pop(name.upper())
    build = _c10d._new_process_group_helper

    @functools.wraps(build)
    def build_group(size: int, rank: int, ranks: Any, backend: str, *args: Any, **kw: Any) -> Any:
        if not uses_backend(backend, name):
            return build(size, rank, ranks, backend, *args, **kw)
        dist.Backend._plugins[name.upper()] = plugin
        try:
            return build(size, rank, ranks, dist.Backend(name), *args, **kw)
        finally:
            del dist.Backend._plugins[name.upper()]

    _c10d._new_process_group_helper = build_group  # type: ignore[assignment]


def uses_backend(backend: object, name: str) -> bool:
    """Whether a backend string such as "xlax" or "cpu:gloo,xla:xlax" names this backend."""
    return any(part.split(":")[-1] == name for part in str(backend).lower().split(","))


def own_rendezvous(name: str, rendezvous: Callable[..., Iterator[Any]]) -> None:
    """Let `init_process_group(name)` call `rendezvous(torch's, url, rank, size, timeout=...)`."""
    original = _c10d.rendezvous

    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        # torch does not say which backend a rendezvous is for; only its caller knows.
        if uses_backend(sys._getframe(1).f_locals.get("backend"), name):
            return rendezvous(original, *args, **kwargs)
        return original(*args, **kwargs)

    _c10d.rendezvous = choose


def make_gloo(
    store: dist.Store, rank: int, size: int, address: str, timeout: datetime.timedelta
) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def attach_gloo(group: dist.ProcessGroup, gloo: Any) -> None:
    """A group keeps its name and its device types in its backends, so it needs one."""
    kind = dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, gloo)
    group._set_default_backend(kind)


def source_of(gloo_receive: Any) -> int:
    return int(gloo_receive._source_rank())


def group_named(name: str) -> dist.ProcessGroup | None:
    return next((group for group, known in _c10d._world.pg_names.items() if known == name), None)


def premul_factor(op: Any) -> Any:
    return op.__getstate__()[1]


def collective_options(name: str, **values: Any) -> Any:
    options = getattr(torch._C._distributed_c10d, f"{name}Options")()
    for field, value in values.items():
        setattr(options, field, value)
    return options


_libraries: list[torch.library.Library] = []


def override_xla_kernel(operator: str, kernel: Callable[..., Any]) -> None:
    """Make XLA tensors reach `kernel(previous kernel, *arguments)` for "namespace::name"."""
    namespace, name = operator.split("::")
    previous = torch.library.get_kernel(operator, "XLA")
    overload = getattr(getattr(torch.ops, namespace), name).default
    generic = functools.partial(overload._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    # Without a kernel for XLA, the generic one ran. `call_boxed` would crash on its list results.
    had_kernel = overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.XLA)

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        before = functools.partial(previous.call_boxed, keys) if had_kernel else generic
        return kernel(before, *args, **kwargs)

    _libraries.append(torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
        _libraries[-1].impl(name, call, "XLA", with_keyset=True, allow_override=True)


def intercept_xla_writes(kernel: Callable[[str], Any]) -> None:
    """Call `kernel(name)` in place of each operator through which a C++ backend fills tensors."""
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    for operator in torch._C._dispatch_get_all_op_names():
        namespace, _, name = operator.partition("::")
        if namespace == "c10d" and name.endswith("_") and "barrier" not in name:
            _libraries[-1].impl(name, lambda *_, name=name, **__: kernel(name.strip("_")), "XLA")


def before_cpu_fallback(callback: Callable[[Any], None]) -> None:
    """Call back before an operator with no kernel for its device copies its inputs to the CPU."""

    def call(keys: Any, tensors: Any) -> Any:
        callback(tensors)
        rest = keys.remove(torch._C.DispatchKey.BackendSelect)
        return torch.ops.aten._to_cpu.default.redispatch(rest, tensors)

    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl("_to_cpu", call, "BackendSelect", with_keyset=True)


def called_from(module: str) -> bool:
    """Whether code of this module is on the calling thread's stack. Slow."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def let_zero_load_xla_state() -> None:
    """ZeroRedundancyOptimizer loads its peers' state with `map_location="xla"`, which torch lacks.

    XLA tensors are saved as CPU storage plus their device, so the storage can stay where it is.
    """

    def restore(storage: Any, location: str) -> Any:
        zero = "torch.distributed.optim.zero_redundancy_optimizer"
        return storage if location.startswith("xla") and called_from(zero) else None

    torch.serialization.register_package(1000, lambda _: None, restore)


def complete_mesh(mesh: Any, constructor_arguments: dict[str, Any]) -> None:
    """Do for an "xla" DeviceMesh what its constructor does for every other device type."""
    if constructor_arguments.get("_init_backend", True):
        override = constructor_arguments.get("backend_override")
        mesh._init_process_groups(override or ((None, None),) * mesh.ndim)
    found = (mesh.mesh == dist.get_rank()).nonzero()
    mesh._coordinate_on_dim = found[0].tolist() if len(found) else None
