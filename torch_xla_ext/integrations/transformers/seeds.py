"""Makes the device's random numbers under Trainer depend only on the seed and the step.

torch_xla draws a new seed at every `sync`, and Trainer syncs when it loads, logs, evaluates and
saves. A resumed run makes other syncs, so each step's seed is derived from the last step's alone.
A TrainerCallback cannot do this: it would have to run both before and after the script's own.
"""

import random
from typing import Any

import torch_xla.core.xla_model as xm

from torch_xla_ext.integrations.accelerate import shared_seed, when
from torch_xla_ext.patching.registry import Original, patch

_TRAINER = "transformers.trainer:Trainer"
_HANDLER = "transformers.trainer_callback:CallbackHandler"
_NEXT = "_xlax_next_seed"  # On a Trainer's handler of callbacks, the seed of its next step.
_SEEDS = "Gives a resumed run the dropout masks that the uninterrupted run has"


@patch(f"{_HANDLER}.on_train_begin", when.TRAINER, _SEEDS, "self", feature=f"{_TRAINER}.train")
def _begin_run(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    control = original(self, *args, **kwargs)
    setattr(self, _NEXT, xm.get_rng_state())
    return control


@patch(f"{_HANDLER}.on_step_begin", when.TRAINER, _SEEDS, "self", feature=f"{_TRAINER}.train")
def _begin_step(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(self, _NEXT):
        xm.set_rng_state(getattr(self, _NEXT))
    control = original(self, *args, **kwargs)  # A callback may choose another seed.
    setattr(self, _NEXT, random.Random(xm.get_rng_state()).getrandbits(63))
    return control


@patch(f"{_TRAINER}._save_rng_state", when.TRAINER, _SEEDS, "self output_dir", "get_rng_state")
def _save_seed(original: Original, self: Any, output_dir: str) -> None:
    running = xm.get_rng_state()
    xm.set_rng_state(getattr(self.callback_handler, _NEXT, running))
    try:
        original(self, output_dir)
    finally:
        xm.set_rng_state(running)
    shared_seed.save(output_dir, self.args.process_index)


@patch(f"{_TRAINER}._load_rng_state", when.TRAINER, _SEEDS, "self checkpoint", "set_rng_state")
def _load_seed(original: Original, self: Any, checkpoint: str | None) -> None:
    try:
        original(self, checkpoint)
    except KeyError as error:  # A checkpoint from a CPU or a GPU has no seed for XLA.
        if error.args != ("xla",):
            raise
    if checkpoint is not None:
        shared_seed.load(checkpoint, self.args.process_index)
    setattr(self.callback_handler, _NEXT, xm.get_rng_state())
