"""What differs between torch 2.8 and 2.9. test/versions.sh runs this with each."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_xla.core.xla_model as xm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from harness import on_ranks, on_shared_ranks, same

IS_2_8 = torch.__version__.startswith("2.8.")


def sharded_weight(shard):
    layer = torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.ones_(layer.weight)
    shard(layer)
    return layer.weight


SHARDERS = {
    "distribute_tensor": lambda mesh: distribute_tensor(torch.ones(2, 1), mesh, [Shard(0)]),
    "from_local": lambda mesh: DTensor.from_local(torch.ones(1, 1), mesh, [Shard(0)]),
    "fully_shard": lambda mesh: sharded_weight(lambda layer: fully_shard(layer, mesh=mesh)),
    "parallelize_module": lambda mesh: sharded_weight(
        lambda layer: parallelize_module(layer, mesh, ColwiseParallel())
    ),
}


@pytest.mark.parametrize("name", SHARDERS)
@on_shared_ranks()
def test_dtensors_on_xla_work_on_2_9_and_ask_for_it_on_2_8(rank, world, name):
    same(SHARDERS[name](init_device_mesh("cpu", (2,))).full_tensor(), [[1], [1]])
    refusal = pytest.raises(NotImplementedError, match=r"needs torch and torch_xla 2\.9 but found")
    with refusal if IS_2_8 else contextlib.nullcontext():
        same(SHARDERS[name](init_device_mesh("xla", (2,))).full_tensor(), [[1], [1]])


@on_shared_ranks()
def test_functional_collectives_serve_xlax_groups_and_still_serve_xm(rank, world):
    x = torch.tensor([rank + 1.0]).to("xla")
    same(functional.all_reduce(x, "max", init_device_mesh("xla", (2,))), [2])
    same(xm.all_reduce("sum", x), [3])


@on_ranks()
def test_the_local_rank_names_the_device_and_2_8_says_where_it_cannot(rank, world):
    warns = IS_2_8 and rank
    with (
        pytest.warns(match=r"needs torch and torch_xla 2\.9") if warns else contextlib.nullcontext()
    ):
        torch.xla.set_device(rank)
    dist.all_reduce(x := torch.ones(1).to(f"xla:{rank}"))
    same(x, [2])
