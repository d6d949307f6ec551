"""The versions for a bug report, and what is wrong with an install. Loads no torch_xla itself."""

import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from torch_xla_ext.utils import versions

_DISTRIBUTIONS = ("torch-xla-ext", "torch", "torch_xla", "libtpu", "jax", "jaxlib", "numpy")
_PROBE = "from torch_xla_ext.cli._device import present_device; print(present_device())"


class CannotCheck(Exception):
    """No case can run, or no further one. The message says why."""


def installed_versions() -> dict[str, str | None]:
    found = {name: versions.installed(name) for name in _DISTRIBUTIONS}
    return {**found, "python": platform.python_version(), "platform": platform.platform()}


def last_lines(output: str, count: int = 12) -> str:
    return "\n".join([line[:300] for line in output.splitlines() if line.strip()][-count:])


def _explain(output: str) -> str:
    if "libtpu is not installed" in output:
        return "torch_xla cannot reach this host's TPU."
    if missing := re.search(r"(libpython[\w.]+): cannot open shared object", output):
        name, wanted = missing[1], "python{}.{}".format(*sys.version_info)
        folders = [sysconfig.get_config_var("LIBDIR") or "", f"{sys.base_prefix}/lib"]
        if folder := next((f for f in folders if f and Path(f, name).exists()), None):
            return (
                f"torch_xla needs {name}, which is in {folder} but not on the loader's path, so "
                f"run `export LD_LIBRARY_PATH={folder}:$LD_LIBRARY_PATH`."
            )
        return (
            f"torch_xla needs {name}, which this Python lacks, so install it (on Debian and "
            f"Ubuntu, `apt install lib{wanted}`) or use a Python built with --enable-shared."
        )
    if "undefined symbol" in output:
        return (
            "torch_xla was built for another torch than the one that loads, so run "
            f"`pip install --force-reinstall {versions.torch_requirements()}`."
        )
    if re.search(r"version `GLIBC(XX)?_[\d.]+' not found", output):
        return "torch_xla needs a newer glibc or libstdc++ than the one that loads, so update it."
    return "torch_xla does not import; try reinstalling it in a new virtual environment."


def probe_device(timeout: float) -> str:
    """Import torch_xla in a child process. Return the default device, or explain the failure."""
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise CannotCheck(f"`import torch_xla` did not end within {timeout:g} s.") from None
    if probe.returncode:
        said = last_lines(probe.stderr, 4) or f"exit code {probe.returncode}"
        raise CannotCheck(f"{_explain(probe.stderr)}\n{said}")
    return probe.stdout.split()[-1]
