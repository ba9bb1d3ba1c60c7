import pytest
import torch

from dynamo_mm.kernels.reference import ACTIVATIONS
from tests.kernels.oracle import LONG, REFERENCE, assert_close, place, randn, random_norm

# tokens, inputs, outputs
SHAPES = [(0, 8, 6), (1, 3, 2), (3, 65, 34), (13, 200, 94), (LONG, 129, 66)]


def check_layer(kernels, shape, activation=None, norm=None):
    tokens, inputs, outputs = shape
    weight, bias = randn(outputs, inputs, scale=inputs**-0.5), randn(outputs)
    options = {"activation": activation, "norm": random_norm(inputs, norm)}
    x = randn(tokens, inputs)
    expected = REFERENCE.linear(weight, bias, **options)(x)
    residual = randn(*expected.shape)
    linear = kernels.linear(weight, bias, **options)
    assert_close(linear(place(kernels, x)), expected)
    added = linear(place(kernels, x), place(kernels, residual))
    assert_close(added, expected + residual)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("norm", [None, "rms", "layer"])
def test_any_shape_matches_the_reference(kernels, shape, norm):
    check_layer(kernels, shape, norm=norm)


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_swiglu_pairs_each_gate_with_its_up(kernels, shape):
    check_layer(kernels, shape, "swiglu", "rms")


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_activations_hold_from_zero_to_the_extremes(native, activation):
    extremes = torch.tensor([0, 1e-20, 90, -90, 1e4, -1e4, 1e15, -1e15])
    x = torch.cat([torch.linspace(-12, 12, 999), extremes]).bfloat16()[:, None]
    weight = torch.ones(2, 1)
    actual = native.linear(weight, activation=activation).logits(x)
    expected = ACTIVATIONS[activation](x.double() @ weight.double().T).float()
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6)


def test_logits_are_not_rounded_to_bfloat16(native):
    weight, x = randn(70, 90), randn(5, 90)
    assert_close(native.linear(weight).logits(x.bfloat16()), x @ weight.T)


def test_rows_come_back_exactly_and_the_layer_still_works(kernels):
    weight, ids, x = randn(70, 33), torch.tensor([69, 0, 17, 17, 32]), randn(2, 33)
    linear = kernels.linear(weight)
    assert torch.equal(linear.rows(ids.to(kernels.device)), place(kernels, weight[ids]))
    assert_close(linear(place(kernels, x)), x @ weight.T)


def test_strided_input_may_also_be_the_residual(kernels):
    weight, x = randn(96, 96, scale=0.1), randn(300, 96)
    linear = kernels.linear(weight)
    for same in (place(kernels, x), place(kernels, x).T.contiguous().T):
        assert_close(linear(same, same), x + x @ weight.T)


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("shape", [(0, 5), (3, 7), (2, 18, 100)], ids=str)
def test_norm_matches_the_reference(kernels, kind, shape):
    x, norm = randn(*shape) + 4, random_norm(shape[-1], kind)
    x = x.bfloat16().float()
    assert_close(kernels.norm(place(kernels, x), norm), REFERENCE.norm(x, norm))


def test_a_nan_stays_visible_and_in_its_own_row(kernels):
    x = randn(3, 70)
    x[1, 9] = torch.nan
    linear = kernels.linear(randn(20, 70), activation="silu")
    assert linear(place(kernels, x)).isnan().sum(1).tolist() == [0, 20, 0]


def test_native_layers_refuse_what_would_read_out_of_bounds(native):
    linear, x = native.linear(randn(6, 8)), randn(2, 8).bfloat16()
    for wrong in [(x[:, :7],), (x.float(),), (x, x), (x, x[:1, :6])]:
        with pytest.raises(ValueError, match=r"expected torch\.bfloat16"):
            linear(*wrong)
    with pytest.raises(IndexError):
        linear.rows(torch.tensor([6]))
    with pytest.raises(ValueError, match=r"\[8\]"):
        native.linear(randn(6, 8), norm=random_norm(7, "rms"))
