"""bfloat16 weights in 12 bits give the very results of those in 16."""

import pytest
import torch

from dynamo_mm.kernels import Weight
from tests.kernels.conftest import build
from tests.kernels.oracle import randn


@pytest.fixture
def both():
    narrow, wide = build("AVX-512 BF16"), build("AVX-512 BF16")
    wide.narrows_floats = False
    return narrow, wide


def awkward(outputs, inputs):
    """Rows of every size, and values far below their row's largest, also side by side."""
    values = randn(outputs, inputs) * torch.logspace(-36, 30, outputs)[:, None]
    values[3] = 0
    values[5, :3], values[6, -1], values[7, 1], values[-1, -1] = 0, 1e-40, -0.0, 1
    return values.bfloat16()


@pytest.mark.parametrize("inputs", [64, 200, 4104])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_any_batch_gives_the_same_bits(both, set_threads, inputs, activation):
    weight, x = Weight.of(awkward(134, inputs)), randn(300, inputs, scale=1e-15).bfloat16()
    assert both[0].arranged(weight, activation).layout == "float12"
    narrow, wide = (kernels.linear(weight, activation=activation) for kernels in both)
    for threads, size in [(1, 1), (2, 7), (2, 9), (3, 16), (2, 17), (2, 300)]:
        set_threads(threads)
        assert torch.equal(narrow.logits(x[:size]), wide.logits(x[:size]))


def test_every_value_comes_back(both):
    values = randn(2**16, 256).bfloat16()
    values[:, 77] = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    # Or the others would all lie below it.
    largest = values[:, 77:78].nan_to_num(1e38, 1e38, 1e38).abs().clamp(1, 1e38)
    values[:, :77] = values[:, :77].clamp(-3, 3) * largest
    values[:, 78:] = values[:, 78:].clamp(-3, 3) * largest
    weight = both[0].arranged(Weight.of(values), None)
    rows = both[0].linear(weight).rows(torch.arange(len(values)))
    assert weight.layout == "float12" and weight.nbytes < 0.78 * values.nbytes
    assert torch.equal(rows.view(torch.int16), values.view(torch.int16))


def test_a_pruned_matrix_stays_in_16_bits(both):
    values = randn(70, 64) * (torch.arange(64) % 2)
    weight = both[0].arranged(Weight.of(values), None)
    assert weight.layout == "float"
    assert torch.equal(both[0].linear(weight).rows(torch.arange(70)).float(), values)
