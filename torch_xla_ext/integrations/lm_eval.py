"""Runs lm-eval's Hugging Face model on every rank's device, in a few shapes."""

import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
from accelerate.utils import gather_object

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import xla_is_accelerator
from torch_xla_ext.patching.registry import Original, patch, supports
from torch_xla_ext.utils.buckets import bucket

_RANKS = "Gives each rank its device and its share of the requests. lm-eval counts only GPUs"
_SHAPES = "Pads a batch to a bucket's length, and scores its continuations on the host"

supports("0.4.13", "lm_eval")


def _declare(name: str, why: str, parameters: str, names: str = "") -> Callable[[Any], Any]:
    target = f"lm_eval.models.huggingface:HFLM.{name}"
    return patch(target, when.ACCELERATE, why, parameters, names, on_import=True)


@_declare("__init__", _RANKS, "self pretrained", "_create_model _rank _world_size")
def _start(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    if xla_is_accelerator() and str(kwargs.get("device")).startswith(("cuda", "xla")):
        kwargs["device"] = "cuda"  # The one name that it does not turn into "cpu".
    original(self, *args, **kwargs)
    if hasattr(self, "accelerator") and self.device.type == "xla":
        # It reports only from a rank 0 whose LOCAL_RANK is 0, but accelerate's follow the ordinals.
        self._rank = int(os.environ.get("RANK", self.accelerator.process_index))
        self._world_size = self.accelerator.num_processes


@_declare("_create_model", _RANKS, "self pretrained")
def _create_model(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    if xla_is_accelerator() and self.device.type == "cuda":
        self._device = torch_xla.device()
    original(self, *args, **kwargs)


@_declare("all_gather", _RANKS, "self tensor")
def _all_gather(original: Original, self: Any, tensor: torch.Tensor) -> Any:
    if self.world_size == 1:
        return tensor
    shares = sorted(gather_object([(self.rank, torch.atleast_1d(tensor.cpu()))]))
    return torch.cat([share for _, share in shares]).to(tensor.device)


@_declare("gather_object", _RANKS, "self obj dst")
def _gather_object(original: Original, self: Any, obj: Any, dst: int = 0) -> Any:
    if self.world_size == 1:
        return [obj]
    shares: Any = [None] * self.world_size if self.rank == dst else None
    dist.gather_object((self.rank, obj), shares, gather_object([self.rank]).index(dst))
    return shares and [share for _, share in sorted(shares)]


class _Scores:
    """Keeps a batch's log-probabilities on the device, and reads only those of continuations.

    lm-eval asks for a batch's logits, and then for the continuation in each of its rows in turn.
    """

    def __init__(self, harness: Any) -> None:
        self._harness = harness
        self._scores = torch.empty(0, device="cpu")
        self._rows: Iterator[torch.Tensor] = iter(())  # For each row, its indices in the scores.

    def _upload(self, tokens: torch.Tensor) -> torch.Tensor:
        extra = bucket(tokens.shape[1], self._harness.max_length) - tokens.shape[1]
        return F.pad(tokens, (0, extra)).to(self._harness.device)

    def compute(self, tokens: torch.Tensor, **more: torch.Tensor) -> torch.Tensor:
        """The result only stands in for the logits. It has their rows and positions."""
        self._scores = torch.empty(0, device="cpu")  # Frees the last batch's.
        padded = {name: self._upload(each) for name, each in more.items()}
        logits = self._harness._model_call(inputs := self._upload(tokens), **padded)
        rows, length, _ = logits.shape
        self._scores = logits.log_softmax(-1, dtype=self._harness.softmax_dtype).flatten(0, 1)
        del logits
        torch_xla.sync(wait=True)  # A search for the batch size must see it run out of memory.
        self._rows = iter(torch.arange(rows * length, device="cpu").view(rows, length))
        extra = padded.get("labels", inputs).shape[1] - more.get("labels", tokens).shape[1]
        return torch.zeros(rows, length - extra, 1, device="cpu")

    def read(self, _stand_in: torch.Tensor, **lengths: int) -> torch.Tensor:
        wanted = self._harness._select_cont_toks(next(self._rows), **lengths)
        padded = F.pad(wanted, (0, bucket(len(wanted)) - len(wanted))).to(self._harness.device)
        return self._scores.index_select(0, padded).cpu()[: len(wanted)]


@_declare("_detect_batch_size", _SHAPES, "self", "_model_call")
@_declare("_loglikelihood_tokens", _SHAPES, "self requests", "_model_call _select_cont_toks")
def _score(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.device.type != "xla":
        return original(self, *args, **kwargs)
    on_host, scores = copy.copy(self), _Scores(self)
    on_host._device = torch.device("cpu")
    on_host._model_call, on_host._select_cont_toks = scores.compute, scores.read
    result = original(on_host, *args, **kwargs)
    self.batch_sizes = on_host.batch_sizes
    return result
