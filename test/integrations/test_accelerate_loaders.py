"""Data loaders that accelerate has prepared."""

import collections
import os
import random
import sys
import threading
import time

import accelerate
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset

from accelerate_helpers import (
    Config,
    configured,
    gathered,
    start,
)
from harness import on_ranks, on_shared_ranks, same, shared_dir

pytestmark = pytest.mark.quick


def prefetching():
    return any(thread.name == "xlax-prefetch" for thread in threading.enumerate())


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def assert_no_loader_is_active(accelerator):
    assert accelerator.gradient_state.active_dataloader is None and not prefetching()


@pytest.mark.parametrize("dispatch", [False, True])
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_every_sample_is_gathered_once(rank, world, dispatch):
    accelerator = configured(dispatch_batches=dispatch)
    for count in (7, 12, 67):
        loader = accelerator.prepare(DataLoader(range(count), batch_size=2))
        assert gathered(accelerator, loader) == list(range(count))
    assert_no_loader_is_active(accelerator)


@pytest.mark.parametrize("dispatch", [False, True])
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_every_object_is_gathered_once(rank, world, dispatch):
    accelerator = configured(dispatch_batches=dispatch)
    seen = []
    for batch in accelerator.prepare(DataLoader(range(10), batch_size=2)):
        assert batch.device == accelerator.device
        seen += accelerator.gather_for_metrics([f"s{i}" for i in batch.tolist()])
    assert seen == [f"s{i}" for i in range(10)]
    assert_no_loader_is_active(accelerator)


@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_skip_first_batches(rank, world):
    accelerator = configured()
    rest = accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(18), 2)), 1)
    assert gathered(accelerator, rest) == list(range(6, 18))
    assert_no_loader_is_active(accelerator)


@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_a_dispatched_stream_is_gathered_once(rank, world):
    accelerator = configured()
    assert gathered(accelerator, accelerator.prepare(DataLoader(Stream(11), 2))) == list(range(11))
    assert_no_loader_is_active(accelerator)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_prefetching_runs_ahead_and_ends_with_the_loop(rank, world):
    accelerator, loaded = start(), []
    ahead = threading.Event()

    def collate(items):
        loaded.append(threading.current_thread())
        if len(loaded) == 6:
            ahead.set()
        return torch.tensor(items)

    loader = accelerator.prepare(DataLoader(range(400), 2, collate_fn=collate))
    for _ in loader:
        assert ahead.wait(30) and not accelerator.gradient_state.end_of_dataloader
        break
    # The first two batches show whether loading draws random numbers.
    assert threading.current_thread() not in loaded[2:] and len(loaded) < 20 and not prefetching()


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_prepared_loader_keeps_its_attributes(rank, world):
    loader = start().prepare(DataLoader(range(400), 2))
    assert loader.dataset == range(400) and len(loader) == 100


@pytest.mark.parametrize("start_at", [0, 100], ids=["first batch", "while prefetching"])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_an_error_in_loading_reaches_the_loop(rank, world, start_at):
    def broken(items):
        if items[0] < 4 or items[0] > 150:
            raise OSError("unreadable sample")
        return torch.tensor(items)

    accelerator = start()
    with pytest.raises(OSError, match="unreadable sample"):
        list(accelerator.prepare(DataLoader(range(start_at, 200), 2, collate_fn=broken)))


@on_ranks(backend=None, by_ordinal=True)  # Its persistent worker outlives it.
def test_an_unfinished_loop_does_not_disturb_the_next(rank, world):
    accelerator = start()
    loader = accelerator.prepare(DataLoader(range(91), 4, num_workers=1, persistent_workers=True))
    unfinished = iter(loader)
    next(unfinished)
    assert gathered(accelerator, loader) == list(range(91))


Row = collections.namedtuple("Row", "x y")


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_batch_keeps_its_container_types(rank, world):
    accelerator = configured(dispatch_batches=False)

    def collate(items):
        x = torch.tensor(items)
        return collections.OrderedDict(
            row=Row(x, (x + 1, "name")),
            counts=collections.defaultdict(int, x=x),
            own=Config(collections.UserDict(x=[Row(x, None)])),
            packed=pack_sequence([x]),
        )

    for step, batch in enumerate(accelerator.prepare(DataLoader(range(8), collate_fn=collate))):
        row, counts, own, packed = batch.values()
        types = [type(part) for part in (batch, row, row.y, counts, own.path)]
        assert types == [
            collections.OrderedDict,
            Row,
            tuple,
            collections.defaultdict,
            collections.UserDict,
        ]
        assert counts["missing"] == 0 and row.y[1] == "name" and packed.batch_sizes.is_cpu
        for tensor in (row.x, row.y[0] - 1, counts["x"], own.path["x"][0].x, packed.data):
            assert tensor.device == accelerator.device
            same(tensor, [2 * step + rank])


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_stream_that_each_rank_reads_keeps_its_padding(rank, world):
    accelerator = configured(dispatch_batches=False)
    # accelerate cannot tell the padding of a stream that each rank reads.
    assert gathered(accelerator, accelerator.prepare(DataLoader(Stream(5), 2))) == [
        *range(5),
        *range(3),
    ]


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_stream_that_shuffles_late_stays_alike(rank, world):
    accelerator = configured(dispatch_batches=False)

    class LateShuffle(IterableDataset):
        def __iter__(self):
            yield from range(20)
            rest = list(range(20, 60))
            while rest:
                time.sleep(0.005 * rank)
                yield rest.pop(random.randrange(len(rest)))

    seen = []
    random.seed(0)
    for batch in accelerator.prepare(DataLoader(LateShuffle(), 2)):
        random.random()
        seen += accelerator.gather(batch).tolist()
    assert sorted(seen) == list(range(60))


@on_shared_ranks(backend=None, by_ordinal=True)
def test_loading_draws_random_numbers_in_accelerates_order(rank, world):
    accelerator = configured(dispatch_batches=False)
    # accelerate reads one batch ahead, so batch n + 1 draws before step n does.
    loader = accelerator.prepare(DataLoader(range(24), collate_fn=lambda _: random.random()))
    random.seed(0)
    draws = [random.random() for _ in range(24)]
    random.seed(0)
    pairs = [(batch, random.random()) for batch in loader]
    assert pairs == list(zip([draws[0], *draws[1:22:2]], [*draws[2::2], draws[23]], strict=True))


@on_shared_ranks(backend=None, by_ordinal=True)
def test_shuffling_follows_the_users_generator(rank, world):
    def shuffled(seed, batch_size):
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(range(12), batch_size, shuffle=True, generator=generator)

    accelerator, plain = start(), shuffled(7, 4)
    torch.manual_seed(rank)
    mine = shuffled(7 + rank, 2)
    generator, loader = mine.generator, accelerator.prepare(mine)
    assert mine.generator is generator
    for _ in range(3):
        assert gathered(accelerator, loader) == torch.cat(list(plain)).tolist()


@on_shared_ranks(backend=None, by_ordinal=True)
def test_each_epoch_is_shuffled_anew(rank, world):
    accelerator = start()
    torch.manual_seed(rank)
    loader = accelerator.prepare(DataLoader(range(12), 2, shuffle=True))
    first, second = gathered(accelerator, loader), gathered(accelerator, loader)
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


@on_ranks(backend=None, by_ordinal=True)
def test_a_stateful_loader_resumes_after_the_batch_that_was_used(rank, world):
    sys.path.append(os.path.join(sys.prefix, "for-tests", "torchdata"))
    accelerator = configured(use_stateful_dataloader=True)
    loader = accelerator.prepare(DataLoader(range(40), 2))
    for step, _ in enumerate(loader):
        if step == 2:
            accelerator.save_state(shared_dir() / "state")
            break
    accelerator.wait_for_everyone()
    accelerator.load_state(shared_dir() / "state")
    rest = gathered(accelerator, loader)
    # accelerate 1.10 takes one step off the saved position, on any device.
    assert rest == list(range(8 if accelerate.__version__.startswith("1.10.") else 12, 40))
