"""XLA tensors in groups of other backends, in a job that has no xlax group."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch_xla.core.xla_model as xm

from harness import on_ranks, same


def calls(rank):
    x, big, peer, world = (
        torch.ones(2).to("xla"),
        torch.ones(4).to("xla"),
        1 - rank,
        dist.group.WORLD,
    )
    parts = [x.clone(), x.clone()]
    mine = parts if rank == 0 else None

    def coalesced():
        with dist._coalescing_manager():
            dist.all_reduce(x)

    return {
        "all_reduce": lambda: dist.all_reduce(x),
        "all_reduce_coalesced": lambda: dist.all_reduce_coalesced(parts),
        "coalescing": coalesced,
        "reduce": lambda: dist.reduce(x, 0),
        "broadcast": lambda: dist.broadcast(x, 0),
        "all_gather": lambda: dist.all_gather(parts, x),
        "all_gather to the CPU": lambda: dist.all_gather([x.cpu(), x.cpu()], x),
        "all_gather_coalesced": lambda: dist.all_gather_coalesced([[x], [x]], [x]),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(big, x),
        "gather": lambda: dist.gather(x, mine),
        "scatter": lambda: dist.scatter(x, mine),
        "reduce_scatter": lambda: dist.reduce_scatter(x, parts),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(x, big),
        "all_to_all": lambda: dist.all_to_all(parts, parts),
        "all_to_all_single": lambda: dist.all_to_all_single(x, x.clone()),
        "send": lambda: dist.send(x, peer),
        "recv": lambda: dist.recv(x, peer),
        "recv from any": lambda: dist.recv(x),
        "batch": lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer)]),
        "DDP": lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to("xla")),
        "functional all_reduce": lambda: funcol.all_reduce(x, "sum", world),
        "functional broadcast": lambda: funcol.broadcast(x, 0, world),
        "functional all_gather": lambda: funcol.all_gather_tensor(x, 0, world),
        "functional reduce_scatter": lambda: funcol.reduce_scatter_tensor(x, "sum", 0, world),
        "functional all_to_all": lambda: funcol.all_to_all_single(x, None, None, world),
        "functional all_reduces": lambda: funcol.all_reduce_coalesced(parts, "sum", world),
        "functional all_gathers": lambda: funcol.all_gather_into_tensor_coalesced(parts, world),
        "functional reduce_scatters": lambda: funcol.reduce_scatter_tensor_coalesced(
            parts, "sum", [0, 0], world
        ),
        "autograd all_gather": lambda: funcol.all_gather_tensor_autograd(x, 0, world),
        "autograd reduce_scatter": lambda: funcol.reduce_scatter_tensor_autograd(
            x, "sum", 0, world
        ),
        "autograd all_to_all": lambda: funcol.all_to_all_single_autograd(x, None, None, world),
    }


def unrefused(rank):
    found = {}
    for name, call in calls(rank).items():
        try:
            call()
            found[name] = "no error"
        except Exception as error:
            if '"xlax"' not in str(error):
                found[name] = str(error)[:300]
    return found


@pytest.mark.parametrize("beside_xlax", [False, True])
@on_ranks(backend="gloo", timeout=20, env={"MULTICPU_STRICT": 0})
def test_gloo_refuses_xla_tensors_and_still_takes_cpu_tensors(rank, world, beside_xlax):
    if beside_xlax:
        dist.new_group(backend="xlax")
    assert unrefused(rank) == {}
    dist.all_reduce(total := torch.tensor([1.0 + rank]))
    same(total, [3])
    same(funcol.all_reduce(total, "sum", dist.group.WORLD).wait(), [6])
    dist.all_gather_object(ranks := [None] * world, rank)
    assert ranks == [0, 1]
    dist.barrier()


@on_ranks(backend=None, env={"MULTICPU_STRICT": 0})  # It mixes pinned and unpinned layouts.
def test_the_stock_backend_still_reduces(rank, world):
    import torch_xla.distributed.xla_backend  # noqa: F401

    dist.init_process_group("xla", init_method="xla://")
    x = torch.tensor([1.0 + rank]).to("xla")
    same(xm.all_reduce("sum", x), [3])
    same(funcol.all_reduce(x, "sum", dist.group.WORLD).wait(), [3])
    same(funcol.all_gather_tensor(x, 0, dist.group.WORLD).wait().sort().values, [1, 2])
    dist.all_reduce(x)
    same(x, [3])
