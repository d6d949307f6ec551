"""A cache of keys and values whose shapes, and whose graphs, are the same for every token."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationMixin
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

# transformers renamed the argument in the course of version 5.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_NAME = "cache" if "cache" in _PARAMETERS else "past_key_values"


class FixedCache(Cache):
    """Token i lies in slot i, in every layer, and the model's mask hides the other slots.

    transformers' `StaticCache` cannot grow, and counts a sliding window's tokens in Python, which
    gives each token a graph of its own.
    """

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=DynamicLayer)
        self.length = self.capacity = 0
        # While the model runs: the slots that it writes, and the layers that have done so.
        self.slots: torch.Tensor | None = None
        self.written: set[int] = set()

    @property
    def is_compileable(self) -> bool:
        """The model must take the cache for a static one, and the search for a dynamic one."""
        return self.slots is not None

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self.slots is None:
            return self.length
        start = self.slots[0] if self.length else 0
        return start + len(self.slots) if layer_idx in self.written else start

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.capacity, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.capacity

    get_max_cache_shape = get_max_length  # Its name in transformers 4.

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.layers += [DynamicLayer() for _ in range(len(self.layers), layer_idx + 1)]
        layer = self.layers[layer_idx]
        if layer.is_initialized:
            layer.keys.index_copy_(2, self.slots, key_states)
            layer.values.index_copy_(2, self.slots, value_states)
        else:
            layer.keys, layer.values = self._filled_up(key_states), self._filled_up(value_states)
            layer.is_initialized = True
        self.written.add(layer_idx)
        return layer.keys, layer.values

    def _filled_up(self, states: torch.Tensor) -> torch.Tensor:
        return F.pad(states, (0, 0, 0, self.capacity - states.shape[2]))

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        for layer in self.layers:
            if layer.is_initialized:
                layer.keys, layer.values = map(self._filled_up, (layer.keys, layer.values))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for layer in self.layers:
            if layer.is_initialized:
                beam_idx = beam_idx.to(layer.keys.device)
                layer.reorder_cache(beam_idx)


class CrossAttentionCache(DynamicCache):
    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """The beams of one input all have the same keys and values here."""


class TrimmedCache(DynamicCache):
    """The cache that the caller gets. Each length costs a program, so it is cut on first use."""

    def __init__(self, padded: Cache, length: int | None, config: Any) -> None:
        super().__init__(config=config)
        self._parts = padded.layers, length, self.__dict__.pop("layers")

    @functools.cached_property
    def layers(self) -> list[Any]:
        padded, length, self.layers = self.__dict__.pop("_parts")
        for index, layer in enumerate(padded):
            if layer.is_initialized:
                self.update(layer.keys[:, :, :length], layer.values[:, :, :length], index)
        return self.layers
