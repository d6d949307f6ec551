"""The versions that this package supports, checked without importing anything."""

import functools
import importlib.metadata

_SERIES = "2.9"
_JAXLIB = "0.7.1"


@functools.cache
def installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _found(distribution: str) -> str:
    version = installed(distribution)
    return f"{distribution} {version}" if version else f"no {distribution}"


def supports_torch(version: str) -> bool:
    return version.startswith(f"{_SERIES}.")


def require_supported_torch() -> None:
    names = ("torch", "torch_xla")
    if not all(supports_torch(installed(name) or "") for name in names):
        raise ImportError(
            f"torch_xla_ext needs torch {_SERIES} and torch_xla {_SERIES} but found "
            f"{' and '.join(map(_found, names))}, so run "
            f"`pip install 'torch=={_SERIES}.*' 'torch_xla=={_SERIES}.*'`."
        )


def require_jaxlib(user: str) -> None:
    names = ("jax", "jaxlib")
    if any(installed(name) != _JAXLIB for name in names):
        raise ImportError(
            f"{user} needs the `cpu` extra of torch-xla-ext but found "
            f"{' and '.join(map(_found, names))}, so run "
            f"`pip install jax=={_JAXLIB} jaxlib=={_JAXLIB}`."
        )
