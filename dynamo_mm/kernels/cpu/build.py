"""The build of the C++ kernels, which pyproject.toml hands to setuptools."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# Relative, as setuptools wants them.
_SOURCES = Path("dynamo_mm/kernels/cpu/csrc")
_FOLDERS = {"x86_64": "x86", "aarch64": "arm", "arm64": "arm"}
_WITHOUT = "DYNAMO_MM_WITHOUT_KERNELS"


class BuildKernels(build_ext):
    """Only an editable install goes on without them: a wheel may be handed to others."""

    def get_source_files(self) -> list[str]:
        return sorted(str(path) for kind in ("*.cpp", "*.h") for path in _SOURCES.rglob(kind))

    def copy_extensions_to_source(self) -> None:
        # Python would prefer an earlier build that has its own version in its name.
        for earlier in _SOURCES.parent.glob("_native.*.so"):
            earlier.unlink()
        super().copy_extensions_to_source()

    def build_extension(self, extension: Any) -> None:
        machine = self.plat_name.rpartition("-")[2]
        extension.optional = self.editable_mode or bool(os.environ.get(_WITHOUT))
        try:
            if machine not in _FOLDERS:
                raise PlatformError(f"there are none for {machine}")
            extension.sources += sorted(map(str, (_SOURCES / _FOLDERS[machine]).glob("*.cpp")))
            extension.depends = self.get_source_files()
            self.compiler.compile = partial(_side_by_side, self.compiler.compile)
            super().build_extension(extension)
        except (CCompilerError, ExecError, PlatformError) as error:
            raise CCompilerError(
                f"{error}\nThe CPU kernels did not build. They need g++ 11 or later, or clang on "
                f"ARM. Set {_WITHOUT}=1 to run on torch's slower operators."
            ) from None


def _side_by_side(compile: Any, sources: list[str], **options: Any) -> list[str]:
    """setuptools would take an extension's files in turn."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda source: compile([source], **options)[0], sources))
