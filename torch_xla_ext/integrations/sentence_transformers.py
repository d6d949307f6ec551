"""Runs `SentenceTransformer` on this rank's device, in a few shapes."""

import contextvars
import sys
from typing import Any

import torch
import torch.nn.functional as F

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import xla_is_accelerator
from torch_xla_ext.patching.registry import Original, patch, supports
from torch_xla_ext.utils.buckets import bucket

_MODEL = "sentence_transformers.sentence_transformer.model"
# `preprocess` calls itself to count the tokens of a prompt, and would count the padding too.
_is_preprocessing = contextvars.ContextVar("is_preprocessing", default=False)

supports("6.3", "sentence_transformers")


@patch(
    "sentence_transformers.base.model:BaseModel.get_device_name",
    when.ACCELERATE,
    "The default device of a `SentenceTransformer` is the XLA device",
    "self",
    on_import=True,
)
def _default_device(original: Original, self: Any) -> Any:
    is_dense = isinstance(self, sys.modules[_MODEL].SentenceTransformer)
    return "xla" if is_dense and xla_is_accelerator() else original(self)


@patch(
    "sentence_transformers.base.modules.transformer:Transformer.preprocess",
    when.ACCELERATE,
    "For a model on XLA, pads a batch of text further, to a bucket's length",
    "self inputs",
    on_import=True,
)
def _preprocess(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_preprocessing.get():
        return original(self, *args, **kwargs)
    outer = _is_preprocessing.set(True)
    try:
        features = original(self, *args, **kwargs)
    finally:
        _is_preprocessing.reset(outer)
    tensors = {name for name, value in features.items() if isinstance(value, torch.Tensor)}
    is_text = tensors - {"token_type_ids"} == {"input_ids", "attention_mask"}
    if not is_text or self.model.device.type != "xla":
        return features
    on_left = self.tokenizer.padding_side == "left"
    if on_left and not getattr(self.config, "rope_parameters", None):
        return features  # More padding would move the tokens to other absolute positions.
    length = features["input_ids"].shape[1]
    extra = bucket(length, self.max_seq_length) - length
    for name in tensors:
        filler = self.tokenizer.pad_token_id if name == "input_ids" else 0
        features[name] = F.pad(features[name], (extra, 0) if on_left else (0, extra), value=filler)
    return features


@patch(
    f"{_MODEL}:SentenceTransformer._inference",
    when.ACCELERATE,
    "Sorts and joins the embeddings on the host. All batches would otherwise be one graph",
    "self inputs",
    on_import=True,
)
def _encode(original: Original, self: Any, inputs: Any, **options: Any) -> Any:
    device = torch.device(options.get("device") or self.device)
    if device.type != "xla" or options["output_value"] != "sentence_embedding":
        return original(self, inputs, **options)
    embeddings = original(self, inputs, **{**options, "save_to_cpu": True})
    return embeddings if options["save_to_cpu"] else embeddings.to(device)
