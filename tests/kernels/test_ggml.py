"""Weights in a GGUF file's blocks, against the gguf package. Also run by test_triton.py."""

from dataclasses import replace

import gguf
import pytest
import torch

from dynamo_mm.kernels import Routing, Weight
from dynamo_mm.kernels.ggml import BLOCK_TYPES, block_weight
from tests.kernels.conftest import INSTRUCTION_SETS, TRITON, build
from tests.kernels.oracle import REFERENCE, assert_close, place, randn, random_blocks, random_norm

every_type = pytest.mark.parametrize("type", BLOCK_TYPES)


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch", *TRITON])
def kernels(request):
    return build(request.param)


def dequantized(weight):
    values = gguf.quants.dequantize(weight.data.numpy(), gguf.GGMLQuantizationType[weight.type])
    return torch.from_numpy(values)


def assert_exact(actual, expected):
    """An offset is added in another order, which may change a float32's last bits."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-7 * float(expected.abs().max()))


@every_type
def test_the_values_are_the_files(type):
    weight = random_blocks(type, 7, 768)
    assert BLOCK_TYPES[type][:2] == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    assert_exact(weight.dense(torch.float32), dequantized(weight))


@every_type
def test_rows_and_columns_are_cut_and_joined_as_blocks(type):
    weight, rows = random_blocks(type, 6, 768), torch.tensor([5, 0, 3])
    values = dequantized(weight)
    joined = Weight.join([weight.take_outputs(rows), weight.take_outputs(slice(1, 3))])
    cut = joined.take_inputs(range(300, 700)).take_inputs(range(20, 390))
    assert (joined.type, cut.type) == (type, type)
    assert_exact(cut.dense(torch.float32), values[[5, 0, 3, 1, 2], 320:690])
    factors = torch.arange(6.0)
    assert_exact(weight.scaled(factors).dense(torch.float32), values * factors[:, None])


def test_stacked_experts_are_a_view_and_a_dry_run_counts_the_files_bytes():
    blocks = random_blocks("Q4_K", 6, 256).data.unflatten(0, (3, 2))
    last = block_weight(blocks, "Q4_K").take_outputs(slice(4, 6))
    assert last.data.data_ptr() == blocks[2].data_ptr()
    dry = block_weight(blocks.to("meta"), "Q4_K")
    assert Weight.join([dry, dry.take_outputs(torch.arange(2))]).nbytes == 8 * 144
    assert not last.joins(random_blocks("Q4_0", 2, 256))
    with pytest.raises(ValueError, match="whole blocks of 210 bytes"):
        block_weight(blocks, "Q6_K")


@every_type
@pytest.mark.parametrize("tokens", [1, 67])
def test_a_product_is_that_of_the_files_values(kernels, type, tokens):
    weight = random_blocks(type, 38, 512 if BLOCK_TYPES[type].weights > 32 else 160)
    x, bias, residual = randn(tokens, weight.inputs), randn(38), randn(tokens, 38)
    linear, ids = kernels.linear(weight, bias), torch.tensor([37, 0, 17, 17])
    actual = linear(place(kernels, x), place(kernels, residual))
    assert_close(actual, x @ dequantized(weight).T + bias + residual)
    assert_close(linear.rows(ids.to(kernels.device)), dequantized(weight)[ids], 5e-3)


@pytest.mark.parametrize("type", ["Q5_0", "Q4_K"])
def test_a_ranks_cut_and_shuffled_columns_are_multiplied(kernels, type):
    whole, x = random_blocks(type, 12, 512), randn(3, 200)
    weight = replace(whole.take_inputs(range(150, 350)), order=torch.randperm(200))
    values = dequantized(whole)[:, 150:350][:, weight.order.argsort()]
    options = {"activation": "swiglu", "norm": random_norm(200, "rms")}
    linear, ids = kernels.linear(weight, **options), torch.tensor([11, 2])
    assert_close(linear(place(kernels, x)), REFERENCE.linear(values, **options)(x))
    assert_close(linear.rows(ids.to(kernels.device)), values[ids], 5e-3)


def test_experts_may_be_blocks(kernels):
    ups, downs = random_blocks("Q4_K", 3 * 32, 256), random_blocks("Q5_1", 3 * 256, 32)
    x, logits = randn(5, 256), randn(5, 3)

    def run(kernels):
        def linears(stacked, count):
            return [
                kernels.linear(stacked.take_outputs(r))
                for r in torch.arange(3 * count).split(count)
            ]

        experts = list(zip(linears(ups, 32), linears(downs, 256), strict=True))
        return kernels.moe(experts, 0, Routing(3, 2))(place(kernels, x), logits.to(kernels.device))

    assert_close(run(kernels), run(REFERENCE))
