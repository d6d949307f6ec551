"""transformers' own `generate`, run on a stand-in for the model that seems to be on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import LogitsProcessorList, StoppingCriteriaList
from transformers.cache_utils import EncoderDecoderCache

from torch_xla_ext.integrations.transformers.generation.cache import (
    CACHE_NAME,
    CrossAttentionCache,
    FixedCache,
    TrimmedCache,
)
from torch_xla_ext.integrations.transformers.generation.steps import Steps, end_step

_HOST = torch.device("cpu")
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor")}


def _moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


class _MixedDevices(TorchFunctionMode):
    """Lets a script's processors and criteria keep their own tensors on the model's device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((kwargs.get("out"), args, kwargs)) if torch.is_tensor(x)]
        if len({tensor.device for tensor in tensors}) > 1:
            name = func.__name__
            is_method = name.endswith("_") and not name.endswith("__")
            if is_method or name in (*_IN_PLACE, "__setitem__") or "out" in kwargs:
                device = tensors[0].device  # What is written to must stay where it is.
            else:  # So must another model's weights.
                weights = (x.device for x in tensors if isinstance(x, torch.nn.Parameter))
                device = next(weights, _HOST)
            args, kwargs = _moved((args, kwargs), device)
        return func(*args, **kwargs)


class _Processors(LogitsProcessorList):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _MixedDevices():
            return super().__call__(*args, **kwargs).cpu()


class _Criteria(StoppingCriteriaList):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _MixedDevices():
            return super().__call__(*args, **kwargs)


class _Chosen:
    """In place of the scores, once the device has taken their argmax. It allows nothing else."""

    def __init__(self, input_ids: torch.Tensor, tokens: torch.Tensor) -> None:
        self.tokens = tokens[:, 0].long()  # The search made them float32, exact up to 2**24.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].tokens if func is torch.argmax else NotImplemented


class _StandIn:
    """Overrides the methods through which `generate` reaches the model and its device."""

    device = _HOST
    _steps: Steps

    def __call__(self, **inputs: Any) -> Any:
        return self._steps.decode(**inputs)

    def get_encoder(self) -> Any:
        encoder: Any = functools.partial(self._steps.encode)
        encoder.forward = self._steps.model.get_encoder().forward  # For its signature.
        return encoder

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        return False

    def _has_unfinished_sequences(self, finished: Any, synced_gpus: bool, device: Any) -> Any:
        model = self._steps.model
        return model._has_unfinished_sequences(finished, synced_gpus, model.device)

    def _prepare_cache_for_generation(
        self, options: Any, inputs: dict[str, Any], mode: Any, batch_size: int, max_length: int
    ) -> None:
        self._steps.max_length = max_length
        if options.use_cache and self._steps.model.config.is_encoder_decoder:
            inputs[CACHE_NAME] = EncoderDecoderCache(FixedCache(), CrossAttentionCache())
        elif options.use_cache:
            inputs[CACHE_NAME] = FixedCache()

    def _get_logits_processor(self, generation_config: Any, **kwargs: Any) -> Any:
        processors = super()._get_logits_processor(generation_config, **kwargs)  # type: ignore[misc]
        wants_scores = generation_config.output_scores or generation_config.output_logits
        is_greedy = generation_config.get_generation_mode() == "greedy_search"
        self._steps.only_tokens = is_greedy and not processors and not wants_scores
        self._steps.allows_nan = bool(generation_config.remove_invalid_values)
        return _Chosen if self._steps.only_tokens else _Processors(processors)

    def _get_stopping_criteria(self, **kwargs: Any) -> Any:
        return _Criteria(super()._get_stopping_criteria(**kwargs))  # type: ignore[misc]


@functools.cache
def _stand_in_class(kind: type) -> type:
    return type(kind.__name__, (_StandIn, kind), {"__module__": kind.__module__})


def _without_padding(cache: Any, steps: Steps) -> Any:
    if not isinstance(cache, EncoderDecoderCache):
        return TrimmedCache(cache, cache.length, steps.model.config)
    cache.self_attention_cache = _without_padding(cache.self_attention_cache, steps)
    cache.cross_attention_cache = TrimmedCache(
        cache.cross_attention_cache, steps.source_length, None
    )
    return cache


def on_host(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model itself is not changed, so other threads and a script's processors can call it."""
    stand_in: Any = object.__new__(_stand_in_class(model.__class__))
    vars(stand_in).update(vars(model), _steps=(steps := Steps(model)))
    for name in ("hf_device_map", "prepare_inputs_for_generation"):  # They lead to the device.
        vars(stand_in).pop(name, None)

    end_step()  # Earlier work must not join the first program.
    names = "inputs", model.main_input_name, "inputs_embeds"
    prompt = next(filter(torch.is_tensor, (*args[:1], *map(kwargs.get, names))), model)
    args = tuple(x.cpu() if torch.is_tensor(x) else x for x in args)
    kwargs = {name: x.cpu() if torch.is_tensor(x) else x for name, x in kwargs.items()}
    outputs = original(stand_in, *args, **kwargs)

    if torch.is_tensor(outputs):
        return outputs.to(prompt.device)
    for name, value in list(outputs.items()):
        is_cache = name == CACHE_NAME
        outputs[name] = _without_padding(value, steps) if is_cache else _moved(value, prompt.device)
    return outputs
