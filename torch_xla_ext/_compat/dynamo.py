"""The private names of Dynamo's frame evaluator. Unlike `torch._dynamo`, they load in no time."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def opaque(function: F) -> F:
    """As `torch.compiler.disable`, but with no wrapper that would slow each call."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def backend(name: str) -> Callable[..., Any]:
    from torch._dynamo import lookup_backend

    return lookup_backend(name)
