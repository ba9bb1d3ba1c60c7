"""Products with packed weights. test_triton.py also runs these under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from dynamo_mm.kernels import Weight
from dynamo_mm.kernels.weight import LARGEST_INT16
from tests.kernels.conftest import INSTRUCTION_SETS, TRITON, build
from tests.kernels.oracle import REFERENCE, assert_close, place, randn, random_norm, random_weight


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch", *TRITON])
def kernels(request):
    return build(request.param)


# format, outputs, inputs, group, zeros, order
WEIGHTS = [
    ("int4", 70, 256, 128),
    ("int4", 10, 1100, 64, True, True),  # its decode is split, and its last group is short
    ("int4", 6, 77, 7, True),  # bytes and tiles straddle groups
    ("int4", 2, 3, 3),
    ("int4", 34, 112, 16, True),
    ("int4", 34, 600, 600, True),
    ("int8", 130, 200, 200),
    ("int8", 6, 96, 32, True, True),
    ("int8", 6, 100, 16),
    ("fp8", 10, 1030, 128),
    ("fp8", 6, 50, 64, False, True),
]


@pytest.mark.parametrize("tokens", [0, 1, 19, 131])
@pytest.mark.parametrize("settings", WEIGHTS, ids=str)
def test_a_product_is_that_of_the_widened_weight(kernels, settings, tokens):
    weight = random_weight(*settings)
    x, bias = randn(tokens, weight.inputs), randn(weight.outputs)
    residual = randn(tokens, weight.outputs)
    actual = kernels.linear(weight, bias)(place(kernels, x), place(kernels, residual))
    assert_close(actual, x @ weight.dense(torch.float32).T + bias + residual)


@pytest.mark.parametrize("inputs", [64, 1024])
def test_a_norm_and_an_activation_go_around_it(kernels, inputs):
    weight, x, residual = random_weight("int4", 12, inputs, 32), randn(3, inputs), randn(3, 6)
    options = {"activation": "swiglu", "norm": random_norm(inputs, "rms")}
    expected = REFERENCE.linear(weight.dense(torch.float32), **options)(x, residual)
    actual = kernels.linear(weight, **options)(place(kernels, x), place(kernels, residual))
    assert_close(actual, expected)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_every_byte_is_decoded_exactly(kernels, format):
    codes = torch.arange(256, dtype=torch.uint8)[:, None]
    codes = codes[codes[:, 0] & 127 != 127] if format == "fp8" else codes  # those two are NaN
    weight = Weight(format, codes, 1, torch.ones(len(codes), 1), None, 1)
    actual = kernels.linear(weight).logits(place(kernels, torch.ones(1, 1)))
    expected = weight.dense(torch.float32).T
    if kernels.rounds_inputs and format == "int8":
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    else:
        assert torch.equal(actual.cpu(), expected)


def test_a_strided_input_may_be_the_residual_and_a_nan_keeps_to_its_row(kernels):
    weight, x = random_weight("int4", 40, 40, 32), randn(3, 40)
    x[1, 0] = torch.nan
    same = place(kernels, x).T.contiguous().T
    actual = kernels.linear(weight)(same, same)
    assert actual[1].isnan().all()
    assert_close(actual[::2], (x + x @ weight.dense(torch.float32).T)[::2])


@pytest.mark.parametrize("settings", WEIGHTS, ids=str)
def test_rows_are_those_of_the_widened_weight(kernels, settings):
    weight = random_weight(*settings)
    ids = torch.tensor([weight.outputs - 1, 0, 1, 1])
    actual = kernels.linear(weight).rows(ids.to(kernels.device))
    assert_close(actual, weight.dense(torch.float32)[ids], 5e-3)


@pytest.mark.parametrize("group", [64, 192])
def test_mixed_columns_meet_mixed_inputs(native, group):
    weight = replace(random_weight("int8", 70, 192, group, True), mixing=0.5 + torch.rand(192))
    x, ids, dense = randn(19, 192), torch.tensor([69, 3]), weight.dense(torch.float32)
    assert_close(native.linear(weight)(x.bfloat16()), x @ dense.T)
    assert_close(native.linear(weight).rows(ids), dense[ids], 5e-3)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_an_outlier_spares_the_other_inputs(native, format):
    weight, x = random_weight(format, 40, 256, 64), randn(4, 256)
    weight.scales[:, 0], x[:, 5] = 0, 20_000
    assert_close(native.linear(weight)(x.bfloat16()), x @ weight.dense(torch.float32).T)


@pytest.mark.parametrize("inputs", [3, 64, 201])
def test_int16_is_nearly_exact(native, inputs):
    weight, x = random_weight("int16", 70, inputs, inputs), randn(19, inputs)
    dense, ids = weight.dense(torch.float32), torch.tensor([69, 3])
    assert_close(native.linear(weight).logits(x.bfloat16()), x @ dense.T, 1e-3)
    assert_close(native.linear(weight).rows(ids), dense[ids], 5e-3)


@pytest.mark.parametrize("format", ["int8", "int4", "int16"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_levels_and_inputs_do_not_saturate(native, format, sign):
    weight, x = random_weight(format, 3, 512, 512, True), sign * torch.ones(1, 512)
    weight.data.fill_(LARGEST_INT16 if format == "int16" else 255), weight.zeros.fill_(0)
    assert_close(native.linear(weight).logits(x.bfloat16()), x @ weight.dense(torch.float32).T)


def test_a_wrong_width_is_refused_before_it_is_read(kernels):
    if kernels.description == "torch":
        pytest.skip("torch checks for itself")
    linear, x = kernels.linear(random_weight("int8", 6, 8, 8)), place(kernels, randn(2, 8))
    for wrong in [(x[:, :7],), (x, x)]:
        with pytest.raises(ValueError, match="expected"):
            linear(*wrong)


def test_a_captured_product_follows_its_input(kernels):
    if kernels.device.type != "cuda":
        pytest.skip("needs a GPU")
    weight, x = random_weight("int4", 70, 1024, 128, True, True), randn(2, 1024)
    linear, given = kernels.linear(weight), place(kernels, 0 * x)
    linear(given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear(given)
    given.copy_(x)
    graph.replay()
    assert_close(out, x @ weight.dense(torch.float32).T)


@pytest.mark.parametrize("level", [0, 255])
def test_mixed_inputs_of_one_size_do_not_overflow(native, level):
    weight = replace(random_weight("int8", 3, 256, 256), mixing=torch.ones(256))
    weight.data.fill_(level)
    lone = torch.eye(64)[:4].repeat(1, 4)  # the transform spreads each evenly over 64 columns
    x = torch.cat([lone, -lone])
    assert_close(native.linear(weight)(x.bfloat16()), x @ weight.dense(torch.float32).T)
