import re
from unittest import mock

import pytest
import torch

from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.cpu import backend as cpu
from dynamo_mm.kernels.cpu.onednn import OneDnnKernels, onednn_supports
from tests.kernels.arm.emulation import PROCESSORS, guest
from tests.kernels.oracle import INTERPRETED

CPU = torch.device("cpu")
INSTRUCTION_SETS = ["AVX-512 BF16", "AVX-512 VNNI", "AVX-512", "AVX-VNNI", "AVX2", *PROCESSORS]
# Without a GPU, test_triton.py runs these tests again under the interpreter, which lacks bfloat16.
if INTERPRETED:
    TRITON = {"triton_float16": (CPU, torch.float16)}
elif torch.cuda.is_available():
    TRITON = {
        f"triton_{name}": (torch.device("cuda"), getattr(torch, name))
        for name in ("bfloat16", "float16", "float32")
    }
else:
    TRITON = {}


def build(backend):
    if backend in TRITON:
        from dynamo_mm.kernels.cuda.backend import TritonKernels

        return TritonKernels(*TRITON[backend])
    if backend == "torch":
        return Kernels(CPU, torch.float32, backend)
    if backend == "oneDNN":
        if not onednn_supports(torch.float32):
            pytest.skip("torch was built without oneDNN")
        packing = OneDnnKernels(CPU, torch.float32, backend)
        packing.least_packed = 0
        return packing
    if backend in cpu.instruction_sets():
        return cpu.NativeKernels(backend)
    if backend not in PROCESSORS:
        pytest.skip(f"this processor lacks {backend}")
    with mock.patch.object(cpu, "instruction_sets", return_value={backend: guest(backend)}):
        return cpu.NativeKernels(backend)


def pytest_collection_modifyitems(items):
    """Emulation is slow, and the later ARM levels differ from NEON only in integer products."""
    alike = r"attention|reach|delta|mamba|fp8|kernels/test_linear|gelu-(None|packing[15])"
    slowest = r"their_batch\[NEON.*-swiglu|neighbours\[NEON-64"

    def is_left_out(item):
        is_repeated = "[NEON " in item.name and re.search(alike, item.nodeid)
        return is_repeated or re.search(slowest, item.name)

    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch", "oneDNN", *TRITON])
def kernels(request):
    return build(request.param)


@pytest.fixture(params=INSTRUCTION_SETS)
def native(request):
    return build(request.param)


@pytest.fixture(params=list(cpu.instruction_sets()))
def own(request):
    """Those that run in this very process."""
    return build(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
