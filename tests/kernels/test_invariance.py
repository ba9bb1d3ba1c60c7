"""The C++ kernels give a row the same bits in any batch, chunking and thread count."""

import pytest
import torch

from dynamo_mm.kernels.cpu.backend import NativeKernels
from tests.kernels.oracle import Sequences, randn, random_norm


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_linear_rows_ignore_their_batch(native, set_threads, quantization, activation):
    kernels = NativeKernels(native.instruction_set, quantization)
    norm = random_norm(201, "layer")
    linear = kernels.linear(randn(150, 201), randn(150), activation=activation, norm=norm)
    x = randn(300, 201).bfloat16()
    set_threads(1)
    whole = linear.logits(x)
    for threads, size in [(1, 1), (2, 7), (3, 13), (2, 300)]:
        set_threads(threads)
        assert torch.equal(torch.cat([linear.logits(part) for part in x.split(size)]), whole)


@pytest.mark.parametrize(("head_dim", "block_size"), [(64, 32), (24, 5)])
def test_attention_ignores_chunking_and_neighbours(native, set_threads, head_dim, block_size):
    sequences = Sequences(native, [530, 40], 6, 2, head_dim, block_size, "rms")
    set_threads(1)
    (alone,) = sequences.run([530, 0])
    for threads, steps in [(2, [[1, 0]] * 530), (3, [[255, 9], [2, 30], [273, 1]])]:
        set_threads(threads)
        assert torch.equal(sequences.run(*steps)[0], alone)
