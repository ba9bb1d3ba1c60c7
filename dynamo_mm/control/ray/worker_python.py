"""Tries the Python that `--runtime-env` names. Ray would start a broken one again for ever."""

import os
import subprocess
from collections.abc import Mapping
from typing import Any

from dynamo_mm.errors import StartupError

_IMPORT_SECONDS = 300


def check_worker_python(runtime_env: Mapping[str, Any]) -> None:
    """Raises `StartupError`."""
    python, variables = runtime_env.get("py_executable"), runtime_env.get("env_vars") or {}
    # Other keys, such as `conda` or `working_dir`, may themselves provide the program.
    if not python or runtime_env.keys() - {"py_executable", "env_vars"}:
        return
    if not isinstance(variables, dict):
        raise StartupError("--runtime-env: env_vars must be an object of names and values")
    expanded = {name: os.path.expandvars(str(value)) for name, value in variables.items()}
    refusal = f"--runtime-env names {python!r}, which cannot import ray"
    try:
        # Ray also hands it to bash, so it may have arguments.
        tried = subprocess.run(
            ["bash", "-c", f"exec {python} -c 'import ray'"],
            env=os.environ | expanded,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise StartupError(f"{refusal} within {_IMPORT_SECONDS} s") from None
    if tried.returncode:
        cause = tried.stderr.strip().rpartition("\n")[2] or f"exit status {tried.returncode}"
        raise StartupError(f"{refusal}: {cause}")
