"""Builds the extension modules with CMake. The package metadata is in pyproject.toml."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MODULES = [
    "torch_xla_ext.multicpu._bridge",
    "torch_xla_ext.guard._native",
    "torch_xla_ext._compat._executor",
    "torch_xla_ext.cli.tpu._libtpu",
]


def pjrt_include_dir() -> Path:
    """The folder that holds pjrt_c_api.h in OpenXLA's wheel."""
    files = importlib.metadata.files("xla-cpu-pjrt") or []
    return next(Path(file.locate()).parent for file in files if file.name == "pjrt_c_api.h")


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        # An isolated build gets its dependencies at a new path each time, so a cache goes stale.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "PJRT_INCLUDE_DIR": pjrt_include_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, *defines], check=True)
        subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count() or 1)], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(folder / target.name), str(target))


setup(ext_modules=[Extension(name, []) for name in MODULES], cmdclass={"build_ext": CMakeBuild})
