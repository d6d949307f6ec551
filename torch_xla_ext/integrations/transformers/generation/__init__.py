"""`model.generate` in a fixed number of programs.

transformers' own search runs on the host, where its tensors may grow (search.py). Each of its calls
of the model is padded to one of a few shapes (steps.py), around a cache of a fixed size (cache.py).
route.py says which calls can go this way. All but this module import transformers.
"""

from collections.abc import Callable
from typing import Any

from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch

_GENERATE = "transformers.generation.utils:GenerationMixin.generate"


def _is_on_xla(model: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(model.device.type == "xla")


@patch(
    _GENERATE,
    when.XLAX_JOB,
    "Searches on the host and runs the model in a few fixed shapes. Each token would compile",
    "self inputs generation_config",
    "_prepare_generation_config _prepare_cache_for_generation _get_logits_processor "
    "_get_stopping_criteria",
    on_import=True,
    feature=_GENERATE,
    concerns=_is_on_xla,
)
def _generate(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_on_xla(self):
        return original(self, *args, **kwargs)
    from torch_xla_ext.integrations.transformers.generation import route

    return route.generate(original, self, *args, **kwargs)
