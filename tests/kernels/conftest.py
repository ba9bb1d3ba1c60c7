import pytest
import torch

from dynamo_mm.kernels import cpu
from dynamo_mm.kernels.onednn import OneDnnKernels, onednn_supports
from dynamo_mm.kernels.reference import Kernels

CPU = torch.device("cpu")
INSTRUCTION_SETS = ["AVX-512", "AVX2"]


def build(backend, quantization=None):
    if backend == "torch":
        return Kernels(CPU, torch.float32, quantization, backend)
    if backend == "oneDNN":
        if not onednn_supports(torch.float32):
            pytest.skip("torch was built without oneDNN")
        return OneDnnKernels(CPU, torch.float32, quantization, backend)
    if backend not in cpu.instruction_sets():
        pytest.skip(f"this processor lacks {backend}")
    return cpu.NativeKernels(backend, quantization)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch", "oneDNN"])
def kernels(request):
    return build(request.param)


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch"])
def int8_kernels(request):
    return build(request.param, "int8")


@pytest.fixture(params=INSTRUCTION_SETS)
def native(request):
    return build(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
