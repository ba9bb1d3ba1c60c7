"""Weights in a GGUF file's blocks, against the gguf package. Also run by test_triton.py."""

from dataclasses import replace

import gguf
import pytest
import torch

from dynamo_mm.kernels import Routing, Weight
from dynamo_mm.kernels.cpu.replay import Replay
from dynamo_mm.kernels.ggml import BLOCK_TYPES, block_weight
from dynamo_mm.kernels.operations import Product
from dynamo_mm.kernels.reference import SideBySide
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


@every_type
@pytest.mark.parametrize("near", [1, 2**-7], ids=["normal", "subnormal"])
def test_the_cpp_kernels_multiply_by_exactly_the_files_values(native, type, near):
    weight = random_blocks(type, 20, 512, near)
    linear, one_hot = native.linear(weight), torch.eye(512).bfloat16()
    expected = dequantized(weight).T
    torch.testing.assert_close(
        linear.logits(one_hot), expected, rtol=0, atol=1e-6 * float(expected.abs().max())
    )


@every_type
def test_the_most_extreme_levels_and_inputs_do_not_saturate(native, type):
    size = BLOCK_TYPES[type].size
    weight, signs = random_blocks(type, 4, 256), torch.tensor([1.0, -1.0])
    levels = weight.data.view(4, -1, size)[..., {"Q6_K": slice(192)}.get(type, slice(4, None))]
    levels.copy_(torch.tensor([0, 127, 128, 255])[:, None, None])
    x = torch.cartesian_prod(signs, torch.tensor([1.0, 0.0, -1.0])).repeat(1, 128)
    for rows in (x, *x.split(1)):
        actual, values = native.linear(weight).logits(rows.bfloat16()), dequantized(weight)
        assert ((actual - rows @ values.T).abs() <= 0.01 * values.abs().sum(1)).all()


@every_type
def test_a_row_ignores_its_batch_and_a_nan_in_another(native, set_threads, type):
    weight = random_blocks(type, 530, 256)
    linear = native.linear(weight, activation="swiglu", norm=random_norm(256, "rms"))
    x = randn(17, 256).bfloat16()
    x[1, 200] = torch.nan
    whole = linear.logits(x)
    assert whole.isnan().sum(1).tolist() == [0, 265] + [0] * 15
    for threads, size in [(1, 1), (2, 2), (2, 3), (1, 4), (3, 13)]:
        set_threads(threads)
        parts = torch.cat([linear.logits(part) for part in x.split(size)])
        assert torch.equal(parts.nan_to_num(), whole.nan_to_num())


@pytest.mark.parametrize("adds", [False, True])
def test_parts_of_different_types_are_replayed_as_one_layer(native, adds):
    weights = [random_blocks(*each, 256) for each in [("Q4_K", 21), ("Q6_K", 5), ("Q8_0", 40)]]
    linear = SideBySide([native.linear(weight) for weight in weights], None)
    (replay,) = native.fuse([Product(linear, "x", "y", adds)])
    x, y = randn(9, 256), randn(9, 66)
    values = {"x": x.bfloat16(), "y": y.bfloat16()}
    replay.run(values, [])
    assert isinstance(replay, Replay)
    assert_close(values["y"], x @ torch.cat([dequantized(w) for w in weights]).T + adds * y)
