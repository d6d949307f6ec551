"""Lightning's Trainer on 2 ranks, against a plain loop in one CPU process."""

import functools
import itertools
import threading

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, IterableDataset

from harness import on_shared_ranks, same, shared_dir
from lightning_helpers import (
    POINTS,
    Counts,
    Regressor,
    assert_same_weights,
    error,
    loader,
    new_net,
    new_trainer,
    reference,
    sgd,
    shuffled,
)

on_two = on_shared_ranks(backend=None)
NUMBERS = DataLoader(torch.arange(8.0), 2)


@pytest.mark.parametrize(
    ("window", "clip", "options"),
    [
        pytest.param(1, None, {}, marks=pytest.mark.quick),
        (2, "norm", {"accelerator": "tpu", "devices": 2, "strategy": "xla"}),
        (1, "value", {"devices": [0, 1], "strategy": "ddp"}),
    ],
)
@on_two
def test_fit_trains_rank_0s_model_as_one_process_would(rank, world, window, clip, options):
    if clip:
        options |= {"gradient_clip_val": 0.5, "gradient_clip_algorithm": clip}
    trainer = new_trainer(accumulate_grad_batches=window, **options)
    module = Regressor(seed=rank)
    before = list(module.parameters())
    trainer.fit(module, loader())
    assert (dist.get_backend(), trainer.global_rank, trainer.world_size) == ("xlax", rank, 2)
    assert_same_weights(module.net, reference(window=window, clip=clip))
    assert list(map(id, module.parameters())) == list(map(id, before))


class Logging(Regressor):
    def training_step(self, points):
        loss = super().training_step(points)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("window", [1, 2])
@on_two
def test_a_steady_step_compiles_nothing_though_rank_0_reads_the_loss(rank, world, window):
    counts = Counts()
    options = {"enable_progress_bar": True, "gradient_clip_val": 1.0, "max_epochs": 1}
    trainer = new_trainer(callbacks=counts, accumulate_grad_batches=window, **options)
    trainer.fit(Logging(), DataLoader(POINTS, 1))
    compiled, executed = counts.per_step()
    assert compiled[8:] == [0] * 7
    # One program for the two passes, and one for the update.
    assert sum(executed[8:14]) == 6 + 6 // window, executed


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@on_two
def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights(rank, world, precision):
    class Small(Regressor):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.ones_(self.net.weight)

        def training_step(self, ones):
            output = self.net(ones)
            assert output.dtype == torch.bfloat16
            return output.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    trainer = new_trainer(precision=precision, max_epochs=1)
    trainer.fit(module := Small(), DataLoader(torch.ones(2, 1)))
    assert module.net.weight.item() == pytest.approx(0.999)  # bfloat16 would keep 1.


@on_two
def test_manual_optimization_with_two_optimizers(rank, world):
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, points):
            self.manual_backward(error(self.net, points))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            first, *rest = self.parameters()
            return sgd([first]), sgd(rest)

    new_trainer().fit(module := Manual(), loader())
    assert_same_weights(module.net, reference())


@pytest.mark.parametrize("synced", [False, True])
@on_two
def test_batch_norm_statistics_follow_rank_0_or_cover_all_ranks(rank, world, synced):
    class Normed(Regressor):
        def __init__(self):
            super().__init__()
            self.net.insert(0, torch.nn.BatchNorm1d(4))

        def validation_step(self, points):
            self.mean = self.net[0].running_mean.cpu()

    trainer = new_trainer(max_epochs=1, sync_batchnorm=synced)
    trainer.fit(module := Normed(), loader(), DataLoader(POINTS[:2]))
    expected = torch.nn.BatchNorm1d(4)
    for points in shuffled(0).split(8) if synced else shuffled(0)[::2].split(4):
        expected(points)
    torch.testing.assert_close(module.mean, expected.running_mean)


@on_two
def test_the_scripts_own_ddp_strategy_keeps_its_settings_and_its_class(rank, world):
    class Own(DDPStrategy):
        def barrier(self, *args):
            calls.add("barrier")
            super().barrier(*args)

    def hook(state, bucket):
        calls.add("hook")
        return allreduce_hook(state, bucket)

    calls, module = set(), Regressor()
    module.unused = torch.nn.Linear(1, 1)
    trainer = new_trainer(
        strategy=(strategy := Own(find_unused_parameters=True, ddp_comm_hook=hook))
    )
    trainer.fit(module, loader())
    assert trainer.strategy is strategy and calls == {"barrier", "hook"}
    assert_same_weights(module.net, reference())


@on_two
def test_an_optimizer_made_before_the_move_trains_in_each_fit(rank, world):
    module = Regressor()
    optimizer = sgd(module.parameters())
    module.configure_optimizers = lambda: optimizer
    for _ in range(2):
        new_trainer(max_epochs=1).fit(module, loader())
    assert_same_weights(module.net, reference(shuffled(0).split(8) * 2))


class Measuring(Regressor):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("binary")
        self.seen = torchmetrics.CatMetric()

    def validation_step(self, numbers):
        for reduction in ("mean", "sum", "min", "max"):
            value = getattr(numbers, reduction)()
            self.log(reduction, value, sync_dist=True, reduce_fx=reduction)
        self.accuracy.update(numbers > 2, numbers % 2 == 1)  # 3 of 4 on rank 1, 2 of 4 on rank 0.
        self.log("accuracy", self.accuracy)
        self.seen.update(numbers[: 1 + self.global_rank])  # Of another size on each rank.

    def on_validation_epoch_end(self):
        self.numbers = sorted(self.seen.compute().tolist())
        self.seen.reset()
        self.gathered = self.all_gather({"row": torch.full((3,), self.global_rank)})["row"].cpu()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
@on_two
def test_logged_values_and_torchmetrics_cover_all_ranks(rank, world, stage):
    trainer, module = new_trainer(num_sanity_val_steps=1, max_epochs=1), Measuring()
    getattr(trainer, stage)(module, *[loader()] * (stage == "fit"), NUMBERS)
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    assert logged == {"mean": 3.5, "sum": 28, "min": 0, "max": 7, "accuracy": 5 / 8}
    assert module.numbers == [0, 1, 3, 4, 5, 7]
    same(module.gathered, [[0, 0, 0], [1, 1, 1]])
    assert trainer.strategy.broadcast({"from": rank}, src=1) == {"from": 1}


@on_two
def test_a_value_logged_with_sync_dist_at_each_step(rank, world):
    class Module(Regressor):
        def training_step(self, points):
            self.log("loss", loss := error(self.net, points), sync_dist=True)
            return loss

        def on_train_batch_end(self, *_):
            losses.append(self.trainer.callback_metrics["loss"].item())

    losses, batches = [], shuffled(0).split(8)
    new_trainer(max_epochs=1).fit(module := Module(), loader())
    nets = [new_net(), *(reference(batches[:n]) for n in (1, 2, 3))]
    assert losses == pytest.approx([e.item() for e in map(error, nets, batches)], rel=1e-5)
    assert_same_weights(module.net, reference(batches))


@on_two
def test_predict_gives_each_sample_once_from_rank_0s_weights(rank, world):
    parts = new_trainer().predict(Regressor(seed=rank), DataLoader(POINTS[:7], 2))
    torch.testing.assert_close(torch.cat(parts), new_net()(POINTS[rank:7:2]).detach())


class Scored(Regressor):
    """Its score is best after the second epoch. `save_hyperparameters` keeps `scale` whole."""

    def __init__(self, scale):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.scale = scale

    def validation_step(self, numbers):
        self.log("score", abs(self.current_epoch - 1) + numbers.mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.parameters(), 0.01)


def adam_reference(epochs):
    batches = torch.cat([shuffled(epoch) for epoch in range(epochs)]).split(8)
    return reference(batches, optimizer=functools.partial(torch.optim.AdamW, lr=0.01))


@pytest.mark.parametrize("plugins", [[], [AsyncCheckpointIO]], ids=["plain", "async"])
@on_two
def test_early_stopping_the_best_checkpoint_and_resuming(rank, world, plugins):
    def fit(epochs, **resume):
        saver = ModelCheckpoint(shared_dir(), monitor="score", save_last=not plugins)
        trainer = new_trainer(
            callbacks=[saver, EarlyStopping("score", patience=2)],
            enable_checkpointing=True,
            max_epochs=epochs,
            plugins=[plugin() for plugin in plugins],
        )
        module = Scored(torch.nn.BCELoss(torch.ones(1)))
        trainer.fit(module, loader(), NUMBERS, **resume)
        dist.barrier()
        return trainer, module, saver.best_model_path

    *_, best = fit(2)
    trainer, module, still_best = fit(9, ckpt_path=best, weights_only=False)
    assert (trainer.current_epoch, still_best) == (4, best)
    assert_same_weights(module.net, adam_reference(4))
    assert_same_weights(
        Scored.load_from_checkpoint(best, weights_only=False).net, adam_reference(2)
    )
    saved = torch.load(best, weights_only=False)
    assert (
        saved["state_dict"]["net.0.bias"].is_cpu
        and saved["hyper_parameters"]["scale"].weight.is_cpu
    )


@on_two
def test_sigterm_on_rank_0_stops_all_ranks_at_one_step(rank, world):
    class Module(Regressor):
        def on_train_epoch_start(self):
            if (rank, self.current_epoch) == (0, 1):
                self.trainer._signal_connector.received_sigterm = True

    trainer = new_trainer()
    with pytest.raises(SIGTERMException):
        trainer.fit(Module(), loader())
    assert trainer.global_step == 4


@on_two
def test_seed_everything_seeds_the_device(rank, world):
    new_trainer().predict(Regressor(), DataLoader(POINTS[:2]))

    def draw(seed):
        lightning.seed_everything(seed, verbose=False)
        return torch.rand(4, device="xla").tolist()

    assert draw(1) == draw(1) != draw(2)


class Watched(torch.utils.data.Dataset):
    def __init__(self):
        self.loaded, self.all_loaded = 0, threading.Event()

    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        self.loaded += 1
        if self.loaded == len(POINTS) // 2:
            self.all_loaded.set()
        return POINTS[index]


@pytest.mark.parametrize("hooked", [False, True])
@on_two
def test_batches_are_loaded_ahead_and_hooks_still_see_them_on_the_cpu(rank, world, hooked):
    class Module(Regressor):
        def on_train_batch_start(self, batch, index):
            assert type(self.trainer.train_dataloader) is DataLoader
            assert index != 1 or dataset.all_loaded.wait(30)

    class Hooked(Module):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.from_numpy(batch.numpy())

    dataset, module = Watched(), Hooked() if hooked else Module()
    new_trainer(max_epochs=1).fit(module, DataLoader(dataset, 4))
    assert_same_weights(module.net, reference(shuffled(0).split(8)))
    assert "xlax-prefetch" not in {thread.name for thread in threading.enumerate()}


@on_two
def test_persistent_workers_start_each_shortened_epoch_anew(rank, world):
    workers = loader(num_workers=1, persistent_workers=True)
    new_trainer(limit_train_batches=3, max_epochs=3).fit(module := Regressor(), workers)
    batches = [batch for epoch in range(3) for batch in shuffled(epoch).split(8)[:3]]
    assert_same_weights(module.net, reference(batches))


@on_two
def test_a_stream_loses_no_batch_between_shortened_epochs(rank, world):
    class Stream(IterableDataset):
        rows = itertools.cycle(POINTS[rank::2])

        def __len__(self):
            return 100

        def __iter__(self):
            return self.rows

    new_trainer(limit_train_batches=3).fit(module := Regressor(), DataLoader(Stream(), 4))
    assert_same_weights(module.net, reference((POINTS.split(8) * 2)[:6]))
