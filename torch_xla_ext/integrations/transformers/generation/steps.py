"""Runs a model on its device, in a few shapes, for a search that passes it tensors on the host.

All padding goes on the right. So every token keeps its place, however the model counts positions.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torch_xla
from transformers.cache_utils import EncoderDecoderCache

from torch_xla_ext.integrations.transformers.generation.cache import CACHE_NAME, FixedCache
from torch_xla_ext.utils.buckets import bucket

_SHORTEST = 32
# A cache starts with room for so many new tokens at most, since `max_length` may be far off.
_ROOM = 256
_ONE_FOR_EACH_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


def end_step() -> None:
    torch_xla.sync(reset_scope=False)  # A profiler's scope may be open.


def _padded(tensor: torch.Tensor, length: int) -> torch.Tensor:
    return F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, length - tensor.shape[1]))


def _tokens(inputs: dict[str, Any], prefix: str = "") -> Any:
    ids = inputs.get(f"{prefix}input_ids")
    return inputs.get(f"{prefix}inputs_embeds") if ids is None else ids


def _pad_mask(inputs: dict[str, Any], name: str, shape: tuple[int, int], length: int) -> None:
    mask = inputs.get(name)
    mask = torch.ones(shape, dtype=torch.long, device="cpu") if mask is None else mask
    inputs[name] = _padded(mask, length)


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    """It is -1 where there is a NaN."""
    return logits.argmax(-1, keepdim=True).masked_fill(logits.isnan().any(-1, keepdim=True), -1)


class Steps:
    """The state of one call of `generate`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.max_length = 0  # Of the sequences, as the cache counts them.
        self.source_length: int | None = None  # Of the encoder's input, if that was padded.
        self.only_tokens = False  # Whether a step's logits give way to their argmax.
        self.allows_nan = False
        self._device = model.device
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""

    def _bucket(self, needed: int, wanted: int = 0) -> int:
        """A power of two, unless that would run past the model's table of positions."""
        length = bucket(max(_SHORTEST, needed, wanted))
        names = "max_position_embeddings", "max_target_positions"
        limits = [getattr(self.model.config, name, None) or 0 for name in names]
        return min([length, *(limit for limit in limits if limit >= needed)])

    def _uploaded(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {k: v.to(self._device) if torch.is_tensor(v) else v for k, v in inputs.items()}

    def encode(self, **inputs: Any) -> Any:
        # Sound and images keep their shapes. So does the text for an encoder that attends in
        # blocks, as BigBird's does, since its length decides which blocks see each other.
        if (tokens := _tokens(inputs)) is not None and not hasattr(self.model.config, "block_size"):
            rows, self.source_length = tokens.shape[:2]
            length = self._bucket(self.source_length)
            self._pad_tokens(inputs, "", length)
            _pad_mask(inputs, "attention_mask", (rows, self.source_length), length)
        outputs = self.model.get_encoder()(**self._uploaded(inputs))
        end_step()
        return outputs

    @staticmethod
    def _pad_tokens(inputs: dict[str, Any], prefix: str, length: int) -> None:
        for name in _ONE_FOR_EACH_TOKEN:
            if inputs.get(prefix + name) is not None:
                inputs[prefix + name] = _padded(inputs[prefix + name], length)

    def _cache(self, inputs: dict[str, Any], count: int) -> FixedCache:
        """The decoder's cache, with room for `count` more tokens."""
        cache = inputs.get(CACHE_NAME)
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        if cache is None:
            cache = FixedCache()
            if not inputs.get("use_cache"):
                cache.grow(self._bucket(count))  # It only tells the sizes.
                return cache
            inputs[CACHE_NAME] = cache  # Phi-3 starts afresh where its rotary embedding changes.
        if (needed := cache.length + count) > cache.capacity:
            cache.grow(self._bucket(needed, min(needed + _ROOM, self.max_length)))
            end_step()
        return cache

    def decode(self, **inputs: Any) -> Any:
        """The model's outputs, with only the last position's logits, which are on the host."""
        rows, count = _tokens(inputs, self._prefix).shape[:2]
        cache = self._cache(inputs, count)
        start, end = cache.length, cache.length + count
        is_prompt = not start and (count > 1 or inputs.get(CACHE_NAME) is None)
        width = self._bucket(count) if is_prompt else count
        self._pad_tokens(inputs, self._prefix, width)
        _pad_mask(inputs, f"{self._prefix}attention_mask", (rows, end), cache.capacity)
        if self.source_length:
            length = self._bucket(self.source_length)
            _pad_mask(inputs, "attention_mask", (rows, self.source_length), length)

        # Numbers that change go to the device in vectors. A scalar 0 or 1 would join the graph.
        cache.slots = torch.arange(start, start + width, device="cpu").to(self._device)
        if "cache_position" in inputs:
            inputs["cache_position"] = cache.slots
        if width > 1:
            last = torch.tensor([count - 1], device="cpu").to(self._device)
            if "logits_to_keep" in inputs:
                inputs["logits_to_keep"] = last
        outputs = self.model(**self._uploaded(inputs))
        cache.length, cache.slots, cache.written = end, None, set()

        if outputs.logits.shape[1] > 1:
            outputs.logits = outputs.logits.index_select(1, last)
        if self.only_tokens:
            outputs.logits = _argmax(outputs.logits)
        end_step()
        outputs.logits = logits = outputs.logits.cpu()
        if not self.allows_nan and (logits < 0 if self.only_tokens else logits.isnan()).any():
            raise ValueError(
                f"The logits after {end} tokens hold NaN. On XLA, that is also what a token "
                "outside the vocabulary gives, or a sequence that is longer than the model's table "
                "of positions. Check the prompt, `max_new_tokens` and the model's dtype."
            )
        return outputs
