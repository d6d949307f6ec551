"""Lightning's Fabric on 2 ranks, against a plain loop in one CPU process."""

import pytest
import torch

from harness import compiles, on_shared_ranks, same, shared_dir
from lightning_helpers import (
    POINTS,
    assert_same_weights,
    error,
    loader,
    new_fabric,
    new_net,
    reference,
    sgd,
    shuffled,
)

on_two = on_shared_ranks(backend=None)


def set_up(fabric, seed):
    net = new_net(seed)
    return fabric.setup(net, sgd(net.parameters(), fused=True))


@pytest.mark.quick
@on_two
def test_accumulation_and_clipping_match_and_a_steady_step_compiles_nothing(rank, world):
    fabric = new_fabric()
    (net, optimizer), batches, marks = set_up(fabric, rank), fabric.setup_dataloaders(loader()), []
    for _ in range(3):
        for index, points in enumerate(batches):
            with fabric.no_backward_sync(net, enabled=index % 2 == 0):
                fabric.backward(error(net, points) / 2)
            if index % 2:
                norm = fabric.clip_gradients(net, optimizer, max_norm=0.5)
                assert rank == 1 or norm.item() > 0.5  # A read on one rank must not hang.
                optimizer.step()
                optimizer.zero_grad()
        marks.append(compiles())
    assert marks[2] == marks[1]
    expected = reference(torch.cat([shuffled(epoch) for epoch in range(3)]).split(16), clip="norm")
    assert_same_weights(net, expected)


@on_two
def test_a_loop_with_its_own_batches_and_a_plain_backward_saves_and_resumes(rank, world):
    def train(net, optimizer, batches):
        for points in batches:
            error(net, fabric.to_device(points[rank::2])).backward()
            optimizer.step()
            optimizer.zero_grad()

    fabric, path = new_fabric(accelerator="tpu", devices=2), shared_dir() / "state.ckpt"
    train(*(first := set_up(fabric, 0)), POINTS.split(8)[:2])
    step = torch.tensor(2, device=fabric.device)
    fabric.save(path, {"net": first[0], "optimizer": first[1], "step": step})
    net, optimizer = set_up(fabric, 5)
    assert fabric.load(path, {"net": net, "optimizer": optimizer})["step"].tolist() == 2
    train(net, optimizer, POINTS.split(8)[2:])
    assert_same_weights(net, reference(POINTS.split(8)))
    assert {value.device.type for value in torch.load(path)["net"].values()} == {"cpu"}


@on_two
def test_collectives_have_the_shapes_that_they_have_on_gpus(rank, world):
    fabric = new_fabric()
    same(fabric.all_gather(torch.full((3,), rank)), [[0, 0, 0], [1, 1, 1]])
    same(fabric.all_gather({"n": rank + 5})["n"], [5, 6])
    same(fabric.all_reduce(torch.tensor(rank + 1.0)), 1.5)
    same(fabric.all_reduce(rank + 1, reduce_op="sum"), 3)
    assert fabric.broadcast({"text": "é" * 5000 * rank}, src=1) == {"text": "é" * 5000}
    x = torch.ones(2, device=fabric.device, requires_grad=True)
    (fabric.all_gather(x, sync_grads=True) * (rank + 1)).sum().backward()
    same(x.grad, [3, 3])


@on_two
def test_bf16_mixed_on_a_model_that_is_built_on_the_device(rank, world):
    fabric, dtypes = new_fabric(precision="bf16-mixed"), []
    with fabric.init_module():
        net = torch.nn.Linear(1, 1, bias=False)
    assert net.weight.device == fabric.device == torch.device("xla:0")
    torch.nn.init.ones_(net.weight)
    net.register_forward_hook(lambda *args: dtypes.append(args[-1].dtype))
    net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 1e-3))
    fabric.backward(net(torch.ones(1, device=fabric.device)).sum())
    optimizer.step()
    assert (net.weight.item(), dtypes) == (pytest.approx(0.999), [torch.bfloat16])
