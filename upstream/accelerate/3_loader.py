"""Report the end of an XLA dataloader on its last batch

MpDeviceLoaderWrapper reads ahead in a thread, so end_of_dataloader and
remainder described the batch that the thread had reached, not the one in
the training loop. gather_for_metrics kept the padding of the last batch,
and gradient accumulation missed its last, shorter window.

Record both values as each batch is read and publish them when it is
yielded. The wrapper takes its loader's place in GradientState. Each pass
owns its prefetch threads, so starting a second no longer ends the first.
"""

# -- file src/accelerate/data_loader.py
# -- before suppress
import sys
from collections import deque


# -- before MpDeviceLoaderWrapper
class _DetachedGradientState:
    """Stands in for the `GradientState` of a loader that runs ahead of the training loop."""

    def _add_dataloader(self, dataloader):
        pass

    def _remove_dataloader(self, dataloader):
        pass


# -- append MpDeviceLoaderWrapper.__init__
self._loader.gradient_state = _DetachedGradientState()
self.end_of_dataloader, self.remainder = False, -1

# -- replace MpDeviceLoaderWrapper.__iter__:super
return self._prefetch()


# -- before MpDeviceLoaderWrapper.set_epoch
def _prefetch(self):
    # The flags travel beside the batches, whose structure an `input_sharding` may depend on.
    flags = deque()

    def read_ahead():
        for batch in self._loader:
            flags.append((self._loader.end_of_dataloader, self._loader.remainder))
            yield batch

    # Each pass has threads of its own, so a second pass does not cut short one that is running.
    parallel_loader = xpl.ParallelLoader(read_ahead(), [self.device], **self._parallel_loader_kwargs)

    gradient_state = GradientState()
    gradient_state._add_dataloader(self)
    try:
        for batch in parallel_loader.per_device_loader(self.device):
            self.end_of_dataloader, self.remainder = flags.popleft()
            yield batch
    finally:
        # This joins the threads, which can no longer run once the interpreter is shutting down.
        if not sys.is_finalizing():
            parallel_loader.close()
    gradient_state._remove_dataloader(self)


# -- file tests/test_xla_values.py
# -- append XlaValuesTester
@staticmethod
def check_gather_for_metrics(accelerator, rank, world):
    # The loader with 40 batches outlasts the prefetch queues.
    for size in (8 * world + 3, 80 * world - 1):
        loader = accelerator.prepare(DataLoader(range(size), batch_size=2))
        next(iter(loader))
        seen = [x for batch in loader for x in accelerator.gather_for_metrics(batch).tolist()]
        assert seen == list(range(size)), f"gathered {len(seen)} of {size} samples"
        assert not accelerator.gradient_state.in_dataloader


def test_gather_for_metrics_drops_padding(self):
    on_all_processes(self.check_gather_for_metrics)


@staticmethod
def check_second_pass(accelerator, rank, world):
    loader = accelerator.prepare(DataLoader(range(60 * world)))
    steps = 0
    for steps, _ in enumerate(loader, 1):
        if steps == 2:
            assert len(list(loader)) == 60
    assert steps == 60, f"the first pass ended after {steps} of 60 steps"


def test_second_pass_leaves_first_running(self):
    on_all_processes(self.check_second_pass)


@staticmethod
def check_accumulation(accelerator, rank, world):
    accelerator.gradient_accumulation_steps = 3
    train = accelerator.prepare(DataLoader(range(5 * world)))
    evaluate = accelerator.prepare(DataLoader(range(world)))
    for loader, expected in [(train, [2, 4]), (accelerator.skip_first_batches(train, 1), [2, 3])]:
        synced = []
        for step, _ in enumerate(loader):
            assert len(list(evaluate)) == 1  # A loop in between must not end this one.
            with accelerator.accumulate():
                if accelerator.sync_gradients:
                    synced.append(step)
        assert synced == expected, f"synced at steps {synced}, not {expected}"


def test_accumulation_syncs_on_last_batch(self):
    on_all_processes(self.check_accumulation)
