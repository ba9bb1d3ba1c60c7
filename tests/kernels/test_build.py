"""What a build does where the kernels cannot be compiled."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def build(tmp_path):
    """On a copy that has only the kernels, so that this checkout's module is left alone."""
    for path in [
        *ROOT.glob("dynamo_mm/kernels/cpu/**/*"),
        ROOT / "pyproject.toml",
        ROOT / "README.md",
    ]:
        if path.suffix in (".py", ".cpp", ".h", ".toml", ".md"):
            copy = tmp_path / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes())

    def run(kind, **environment):
        script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
        environment = os.environ | {"CC": "false", "CXX": "false"} | environment
        command = [sys.executable, "-c", script]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_a_wheel_lacks_the_kernels_only_on_request(build, tmp_path):
    refused = build("wheel")
    assert refused.returncode and "DYNAMO_MM_WITHOUT_KERNELS=1" in refused.stderr
    assert build("wheel", DYNAMO_MM_WITHOUT_KERNELS="1").returncode == 0
    (wheel,) = tmp_path.glob("dist/*-cp311-abi3-*.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "csrc" in name]


def test_an_editable_install_goes_on_and_leaves_no_earlier_module(build, tmp_path):
    earlier = tmp_path / "dynamo_mm/kernels/cpu/_native.cpython-311-x86_64-linux-gnu.so"
    earlier.touch()
    assert build("editable").returncode == 0
    assert not earlier.exists()
