"""The ARM kernels, cross-compiled and run under QEMU on this process's tensors."""

import atexit
import builtins
import hashlib
import os
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import pytest

# The oldest kind of processor that has each level, so that a newer instruction is fatal.
PROCESSORS = {"NEON i8mm": "max,sve=off", "NEON dotprod": "neoverse-n1", "NEON": "cortex-a53"}
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "dynamo_mm/kernels/cpu/csrc"


@cache
def program():
    """Built with the product's flags, and kept until they or the sources change."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    flags = settings["ext-modules"][0]["extra-compile-args"]
    sources = [*sorted(CSRC.glob("arm/*.cpp")), CSRC / "module.cpp", HERE / "guest.cpp"]
    read = [*sources, *sorted(CSRC.rglob("*.h")), HERE / "Python.h"]
    digest = hashlib.sha256(b"".join([str(flags).encode(), *map(Path.read_bytes, read)]))
    path = ROOT / "build/arm" / digest.hexdigest() / "guest"
    if not path.exists():
        shutil.rmtree(path.parents[1], ignore_errors=True)
        path.parent.mkdir(parents=True)
        command = [COMPILER, *flags, f"-I{HERE}", f"-I{CSRC / 'generic'}"]
        run = partial(subprocess.run, cwd=path.parent, check=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(run, [[*command, "-c", source] for source in sources]))
        run([*command, "-static-pie", *path.parent.glob("*.o"), "-o", path])
    return path


class Guest:
    """Stands in for the module of the best instruction set that a processor has."""

    def __init__(self, processor):
        with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
            # Without a limit on its stack, QEMU is mapped far from where our tensors are.
            shell = ["sh", "-c", 'ulimit -s unlimited && exec "$@"', "sh"]
            self._process = subprocess.Popen(
                [*shell, QEMU, "-cpu", processor, program(), str(memory.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[memory.fileno()],
                text=True,
            )
        atexit.register(self._process.communicate)
        self.offered = self._answer().split(",")[:-1]
        for constant in self._answer().split():
            name, value = constant.split("=")
            setattr(self, name, int(value))

    def __getattr__(self, kernel):
        return partial(self._call, kernel)

    def _call(self, kernel, *arguments):
        print(kernel, *(+number for number in arguments), file=self._process.stdin, flush=True)
        kind, _, message = self._answer().partition(" ")
        if kind:
            raise getattr(builtins, kind)(message)

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, f"QEMU ended with {self._process.wait()}"
        return line.rstrip("\n")


@cache
def guest(level):
    for tool in (COMPILER, QEMU):
        if not shutil.which(tool):
            pytest.skip(f"this processor lacks {level}, and {tool} is not installed")
    return Guest(PROCESSORS[level])
