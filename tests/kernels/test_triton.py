import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dynamo_mm.kernels import AttentionBatch, select_kernels
from tests.kernels.oracle import Sequences, assert_close, place, randn, random_norm

triton = pytest.importorskip("triton")
H100_SHARED_BYTES = 227 * 1024


def test_the_kernel_tests_pass_under_the_interpreter():
    # Triton reads this variable when it is imported, so it takes a fresh process.
    here = Path(__file__).parent
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", "triton_float16", "--confcutdir", here, here],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def compiled_for_h100(monkeypatch, tmp_path):
    """Turns each launch into a compilation for sm_90, with the launch's own specialization."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    class AbsentH100:
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

        def get_current_device(self):
            return "absent"

        def get_current_stream(self, device):
            return 0

    compiled, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **options):
        compiled.append(run(self, *args, warmup=True, **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "_active", AbsentH100())
    monkeypatch.setattr(JITFunction, "run", compile_only)
    return compiled


def test_a_7b_models_kernels_compile_for_an_h100(compiled_for_h100):
    from dynamo_mm.kernels.cuda import TritonKernels

    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    linear = kernels.linear(randn(32, 3584), activation="swiglu", norm=random_norm(3584, "layer"))
    linear(randn(1, 3584).bfloat16())
    Sequences(kernels, [71], 28, 4, 128, 32, "rms").run([70], [1])
    kernels.dense_attention(randn(4, 3 * 16 * 80).bfloat16(), 16, [4])

    names = {kernel.name.removesuffix("_kernel") for kernel in compiled_for_h100}
    assert names == {"norm", "swiglu", "prepare", "attention", "merge"}
    for kernel in compiled_for_h100:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= H100_SHARED_BYTES
        if kernel.name == "attention_kernel":
            assert "mma" in kernel.asm["ptx"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_captured_decode_follows_its_refills():
    kernels = select_kernels(torch.device("cuda"), torch.float16)
    sequences = Sequences(kernels, [300], 4, 2, 64, 32)
    sequences.run([298])
    batch = AttentionBatch.for_graph(2, 16, 32, kernels.device)
    qkv, rotary = place(kernels, sequences.qkv[0][:2]), sequences.rotary[0][:2].cuda()
    sequences.attention(qkv, rotary, sequences.pool, 1, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sequences.attention(qkv, rotary, sequences.pool, 1, batch)
    for position in (298, 299):
        qkv[0], rotary[0] = sequences.qkv[0][position], sequences.rotary[0][position]
        batch.refill([position + 1], sequences.tables)
        graph.replay()
        assert_close(out[0], sequences.expected[0][position])
