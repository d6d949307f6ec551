"""The versions that this package supports, checked without importing anything."""

import functools
import importlib.metadata

_SERIES = ("2.8", "2.9")
_JAXLIBS = ("0.7.1", "0.7.2")


@functools.cache
def installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _found(distribution: str) -> str:
    version = installed(distribution)
    return f"{distribution} {version}" if version else f"no {distribution}"


def _series(version: str | None) -> str:
    return ".".join((version or "").split(".")[:2])


def supports_torch(version: str) -> bool:
    return _series(version) in _SERIES


def torch_series() -> str:
    return _series(installed("torch"))


def torch_requirements() -> str:
    """The arguments for pip that give a matching pair, and keep a supported torch."""
    series = torch_series() if torch_series() in _SERIES else _SERIES[-1]
    return f"'torch=={series}.*' 'torch_xla=={series}.*'"


def has_supported_torch() -> bool:
    torch, torch_xla = _series(installed("torch")), _series(installed("torch_xla"))
    return torch == torch_xla and torch in _SERIES


def require_supported_torch() -> None:
    if not has_supported_torch():
        raise ImportError(
            f"torch_xla_ext needs torch and torch_xla both {' or both '.join(_SERIES)} but found "
            f"{_found('torch')} and {_found('torch_xla')}, so run "
            f"`pip install {torch_requirements()}`."
        )


def require_jaxlib(user: str) -> None:
    if installed("jax") != installed("jaxlib") or installed("jaxlib") not in _JAXLIBS:
        raise ImportError(
            f"{user} needs the `cpu` extra of torch-xla-ext but found "
            f"{_found('jax')} and {_found('jaxlib')}, so run "
            f"`pip install jax=={_JAXLIBS[0]} jaxlib=={_JAXLIBS[0]}`."
        )
