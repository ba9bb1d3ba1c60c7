"""The C++ kernels give a row the same bits in any batch, chunking and thread count."""

import pytest
import torch

from tests.kernels.oracle import Sequences, randn, random_norm, random_weight


@pytest.mark.parametrize(
    "packing", [None, ("int16", 201), ("int8", 201), ("int8", 64), ("int4", 128), ("fp8", 32)]
)
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_linear_rows_ignore_their_batch(native, set_threads, packing, activation):
    weight = random_weight(packing[0], 270, 201, packing[1]) if packing else randn(270, 201)
    norm = random_norm(201, "layer")
    linear = native.linear(weight, randn(270), activation=activation, norm=norm)
    x = randn(300, 201).bfloat16()
    set_threads(1)
    whole = linear.logits(x)
    for threads, size in [(1, 1), (2, 4), (2, 7), (3, 13), (2, 300)]:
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


@pytest.mark.parametrize(("head_dim", "block_size"), [(32, 16), (24, 5)])
def test_8_bit_attention_ignores_chunking(own, set_threads, head_dim, block_size):
    sequences = Sequences(own, [300, 40], 6, 2, head_dim, block_size, "rms").narrowed()
    set_threads(1)
    (alone,) = sequences.run([300, 0])
    for threads, steps in [(2, [[1, 0]] * 300), (3, [[255, 9], [2, 30], [43, 1]])]:
        set_threads(threads)
        assert torch.equal(sequences.run(*steps)[0], alone)
