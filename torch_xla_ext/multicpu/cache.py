"""Compiles through the folder that `xr.initialize_cache` names.

torch_xla loads its own entries through a call that XLA's client for plugins lacks, so the device
keeps the cache. An entry is named by a digest of all that the compiler is given.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxlib
import numpy as np
from jaxlib import _jax

from torch_xla_ext._compat import xla
from torch_xla_ext.multicpu import layout

log = logging.getLogger("torch_xla_ext")

# An entry is this line, a checksum of its name and its executable, and the executable.
_HEADER = b"MULTICPU cache entry, version 1\n"
_CHECKSUM_BYTES = 32
# How long to wait for another process that compiles the same program. It may be frozen.
_TURN_SECONDS = 10.0
_CPU_FIELDS = r"^(?:vendor_id|cpu family|model|model name|flags|Features|CPU \w+)\s*:.*"


@functools.cache
def _compiler() -> bytes:
    """Its version and flags, and the CPU for which it writes code."""
    cpu = sorted(set(re.findall(_CPU_FIELDS, Path("/proc/cpuinfo").read_text(), re.M)))
    return repr((jaxlib.__version__, cpu, _jax.CompileOptions().SerializeAsString())).encode()


def _key(stablehlo: bytes, options: Any, name: bytes) -> str:
    options = _jax.CompileOptions.ParseFromString(options.SerializeAsString())
    if options.num_replicas == options.num_partitions == 1:  # Any device can load it.
        options.device_assignment = _jax.DeviceAssignment.create(np.array([[0]]))
    # A compiled step may be named after an object's address, which changes from run to run.
    for address in re.findall(rb"0x[0-9a-f]{8,}", name):
        stablehlo = stablehlo.replace(address, b"0" * len(address))
    parts = _HEADER, _compiler(), options.SerializeAsString(), stablehlo
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _preamble(entry: Path, executable: bytes) -> bytes:
    return _HEADER + hashlib.sha256(entry.name.encode() + executable).digest()


def _load(entry: Path, client: Any, devices: Sequence[Any], options: Any) -> Any | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    executable = stored[len(_HEADER) + _CHECKSUM_BYTES :]
    if not stored.startswith(_preamble(entry, executable)):
        return None
    try:
        return client.deserialize_executable(executable, devices, options)
    except _jax.XlaRuntimeError:
        return None


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    log.warning("MULTICPU cannot add to the compile cache in %s: %s", folder, reason)


def _store(entry: Path, client: Any, compiled: Any) -> None:
    partial = entry.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        executable = client.serialize_executable(compiled)
        partial.write_bytes(_preamble(entry, executable) + executable)
        partial.replace(entry)
    except (OSError, _jax.XlaRuntimeError) as error:
        _warn_once(entry.parent, getattr(error, "strerror", None) or str(error))
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _turn(entry: Path) -> Iterator[None]:
    """Let one rank compile what all need. This only saves work, so it gives way to any trouble."""
    deadline, path = time.monotonic() + _TURN_SECONDS, entry.with_suffix(".lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(path.open("wb"))
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.003)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def compile_or_load(
    client: Any, stablehlo: bytes, devices: Sequence[Any], options: Any, name: bytes = b""
) -> Any:
    folder, readonly = layout.cache_folder()
    # Only a compile writes XLA's dumps.
    if not folder or "--xla_dump_" in os.environ.get("XLA_FLAGS", ""):
        return client.compile_and_load(stablehlo, devices, options)
    entry = Path(folder, f"{_key(stablehlo, options, name)}.multicpu")
    if (found := _load(entry, client, devices, options)) is None:
        with contextlib.nullcontext() if readonly else _turn(entry):
            if (found := _load(entry, client, devices, options)) is None:
                xla.increment_counter("PersistentCacheMiss", 1)
                compiled = client.compile_and_load(stablehlo, devices, options)
                if not readonly:
                    _store(entry, client, compiled)
                return compiled
    xla.increment_counter("PersistentCacheHit", 1)
    return found
