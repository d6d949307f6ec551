"""Which calls of `generate` can run in fixed shapes, and the slow route for the others."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.runtime as xr
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_xla_ext.integrations.transformers.generation import search
from torch_xla_ext.integrations.transformers.generation.cache import CACHE_NAME
from torch_xla_ext.schedule.rank import current_rank

_SEARCHES = ("greedy_search", "sample", "beam_search", "beam_sample")
_CACHES = (None, "dynamic", "dynamic_full", "static", "sliding_window", "hybrid", "hybrid_chunked")
_SLOW_OPTIONS = (
    "output_attentions",  # These three would show the padding.
    "output_hidden_states",
    "return_legacy_cache",
    "prefill_chunk_size",  # These call the model in ways of their own.
    "token_healing",
    "is_assistant",
    "watermarking_config",  # Its detector must draw on the same kind of device.
)
_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "labels"}
_DECODER_ONLY_INPUTS = {"position_ids", "token_type_ids"}
_ENCODER_DECODER_INPUTS = {"decoder_input_ids", "decoder_attention_mask", "encoder_outputs"}


def _obstacle_in_model(model: Any) -> str | None:
    config = model.config
    if not model._can_compile_fullgraph or not model._supports_default_dynamic_cache():
        return "transformers does not declare that it can run with a static cache"
    if config.sub_configs:
        return "it is made of several models"
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return "its cache holds more than keys and values"
    if config._attn_implementation not in ("eager", "sdpa"):
        return f'its attention is "{config._attn_implementation}", and not "sdpa" or "eager"'
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "some of its layers are offloaded"
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        return "another object prepares its inputs, as in PEFT's prompt learning"
    adapters = getattr(model, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return "an activated LoRA counts tokens from the end of the prompt"
    return None


def _obstacle_in_call(model: Any, arguments: dict[str, Any]) -> str | None:
    if arguments.get("custom_generate") is not None:
        return "it was given `custom_generate`"
    given = dict(arguments.get("kwargs", {}))
    if "use_model_defaults" in arguments:  # Only transformers 4 has it.
        given["use_model_defaults"] = arguments["use_model_defaults"]
    options, inputs = model._prepare_generation_config(arguments.get("generation_config"), **given)
    if (mode := options.get_generation_mode(arguments.get("assistant_model"))) not in _SEARCHES:
        return f"it uses {mode.value.replace('_', ' ')}"
    for name in _SLOW_OPTIONS:
        if getattr(options, name, None):
            return f"`{name}` is set"
    if options.guidance_scale not in (None, 1):
        return "`guidance_scale` is set"
    if options.cache_implementation not in _CACHES:
        return f'`cache_implementation` is "{options.cache_implementation}"'
    if options.use_cache and model.training and model.is_gradient_checkpointing:
        return "gradient checkpointing drops the cache until you call `model.eval()`"
    if options.do_sample and xr.is_spmd() and xr.process_count() > 1:
        return "under SPMD the hosts could draw different tokens"
    known = _ENCODER_DECODER_INPUTS if model.config.is_encoder_decoder else _DECODER_ONLY_INPUTS
    for name, value in inputs.items():
        if name == CACHE_NAME and value is not None:
            return "it was given a cache of your own"
        is_known = name in {*_INPUTS, *known, model.main_input_name}
        if not is_known and any(map(torch.is_tensor, tree_leaves(value))):
            return f"xlax cannot pad `{name}`"
    return None


@functools.cache
def _warn_once(name: str, obstacle: str) -> None:
    text = f"{name}.generate is slow on XLA, and compiles for each token, since {obstacle}."
    warnings.warn(text, RuntimeWarning, stacklevel=1)


def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    obstacle = _obstacle_in_model(model) or _obstacle_in_call(model, call.arguments)
    if not obstacle:
        return search.on_host(original, model, *args, **kwargs)
    if not getattr(call.arguments.get("generation_config"), "is_assistant", False):
        _warn_once(type(model).__name__, obstacle)  # An assistant's caller has been warned.

    def launch(*_: Any) -> None:
        """Otherwise each token's read would compute all the earlier tokens again."""
        current_rank().scheduler.flush()

    with model.register_forward_pre_hook(launch), model.register_forward_hook(launch):
        return original(model, *args, **kwargs)
