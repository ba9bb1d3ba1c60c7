import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dynamo_mm.kernels import AttentionBatch, Routing, select_kernels
from tests.kernels.oracle import (
    INTERPRETED,
    Sequences,
    assert_close,
    place,
    randn,
    random_norm,
    random_weight,
)

triton = pytest.importorskip("triton")
SHARED_BYTES = {90: 227 * 1024, 86: 99 * 1024}  # an H100's, and an A10's


@pytest.mark.skipif(INTERPRETED, reason="it would start itself again, without end")
@pytest.mark.parametrize(
    ("path", "cases"), [("kernels", "triton_float16"), ("engine/test_sampler.py", "triton")]
)
def test_the_kernel_tests_pass_under_the_interpreter(path, cases):
    # Triton reads this variable when it is imported, so it takes a fresh process.
    tests = Path(__file__).parents[1] / path
    folder = tests if tests.is_dir() else tests.parent
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", cases, "--confcutdir", folder, tests],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def capability():
    return 90


@pytest.fixture
def compiled(capability, monkeypatch, tmp_path):
    """Turns each launch into a compilation, with the launch's own specialization."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    class AbsentGpu:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return f"absent {capability}"  # Triton keeps its compiler by device

        def get_current_stream(self, device):
            return 0

    compiled, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **options):
        compiled.append(run(self, *args, warmup=True, **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "_active", AbsentGpu())
    monkeypatch.setattr(JITFunction, "run", compile_only)
    return compiled


def test_a_7b_models_kernels_compile_for_an_h100(compiled):
    from dynamo_mm.kernels.cuda.backend import TritonKernels

    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    linear = kernels.linear(randn(32, 3584), activation="swiglu", norm=random_norm(3584, "layer"))
    linear(randn(1, 3584).bfloat16())
    Sequences(kernels, [71], 28, 4, 128, 32, "rms").run([70], [1])
    kernels.dense_attention(randn(4, 3 * 16 * 80).bfloat16(), 16, [4])

    names = {kernel.name.removesuffix("_kernel") for kernel in compiled}
    assert names == {"norm", "swiglu", "prepare", "attention", "merge"}
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[90]
        if kernel.name == "attention_kernel":
            assert "mma" in kernel.asm["ptx"]


@pytest.mark.parametrize(("capability", "head_dim"), [(90, 512), (86, 512), (86, 256)])
def test_gemmas_wide_heads_fit_in_shared_memory(compiled, capability, head_dim):
    from dynamo_mm.kernels.cuda.backend import TritonKernels

    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    Sequences(kernels, [71], 8, 1, head_dim, 32, "rms").run([70], [1])
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_BYTES[capability]


@pytest.mark.parametrize(
    ("capability", "settings", "tokens"),
    [
        (90, ("int4", 128, 3584, 128, True), 1),
        (90, ("int4", 128, 3584, 128, True), 200),
        (90, ("int8", 128, 3420, 20), 33),
        (86, ("fp8", 128, 3584, 128), 64),
        (86, ("fp8", 128, 3584, 3584), 200),
    ],
    ids=str,
)
def test_packed_products_compile_for_tensor_cores(compiled, capability, settings, tokens):
    from dynamo_mm.kernels.cuda.backend import TritonKernels

    weight = random_weight(*settings)
    linear = TritonKernels(torch.device("cpu"), torch.bfloat16).linear(weight, randn(128))
    linear(randn(tokens, weight.inputs).bfloat16(), randn(tokens, 128).bfloat16())
    assert len(compiled) == (2 if tokens <= 64 else 1)
    assert "mma" in compiled[0].asm["ptx"]
    assert compiled[0].metadata.shared <= SHARED_BYTES[capability]


@pytest.mark.parametrize(
    ("capability", "packing", "tokens"),
    [(90, None, 1), (86, None, 200), (90, ("int4", 128, True, True), 1), (86, ("fp8", 128), 200)],
    ids=str,
)
def test_experts_compile_for_tensor_cores(compiled, capability, packing, tokens):
    from dynamo_mm.kernels.cuda.backend import TritonKernels

    def linear(*shape, **options):
        weight = random_weight(packing[0], *shape, *packing[1:]) if packing else randn(*shape)
        return kernels.linear(weight, **options)

    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    pairs = [(linear(256, 256, activation="relu2"), linear(256, 256)) for _ in range(6)]
    kernels.moe(pairs, 0, Routing(6, 2))(randn(tokens, 256).bfloat16(), randn(tokens, 6))
    assert [kernel.name for kernel in compiled] == ["grouped_kernel"] * 2
    for kernel in compiled:
        assert "mma" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability]


def test_the_sampler_compiles_at_start_up_for_an_h100(compiled):
    from dynamo_mm.engine.noise import BatchNoise

    BatchNoise(torch.device("cpu"), 152064)
    assert [kernel.name for kernel in compiled] == ["bounds_kernel", "noise_kernel"]
    assert all(kernel.asm["cubin"] for kernel in compiled)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_captured_decode_follows_its_refills():
    kernels = select_kernels(torch.device("cuda"), torch.float16)
    sequences = Sequences(kernels, [300], 4, 2, 64, 32)
    sequences.run([298])
    batch = AttentionBatch.for_graph(2, 512, 32, kernels.device)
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
