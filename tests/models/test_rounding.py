import pytest
import torch

from dynamo_mm.kernels import Kernels, Norm, Weight
from dynamo_mm.models.loading.rounding import Rounding

CPU = torch.device("cpu")
NARROW, WIDE = 576, 2048
GATE = "layers.0.mlp.gate_proj"


def kernels(**traits):
    made = Kernels(CPU, torch.bfloat16, "test")
    vars(made).update(traits)
    return made


def matrix(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)).bfloat16()


def error(weight, values):
    return float((weight.dense(torch.float32) - values).norm() / values.float().norm())


@pytest.mark.parametrize("inputs", [1, 7, 128, 200])
@pytest.mark.parametrize("hidden", [NARROW, WIDE])
@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.01), ("int4", 0.11)])
@pytest.mark.parametrize("mixes", [False, True])
def test_any_shape_stays_near_and_a_dry_run_counts_its_bytes(
    inputs, hidden, quantization, limit, mixes
):
    values, rounding = matrix(33, inputs), Rounding(quantization, "decoder", hidden)
    values[3], values[4] = 0, values[4].abs()
    rest = (GATE, Norm(torch.ones(inputs), None, 1e-5), kernels(rounds_inputs=mixes))
    weight = rounding(Weight.of(values), *rest)
    assert (weight.format, error(weight, values) < limit) == (quantization, True)
    assert not weight.dense(torch.float32)[3].any()
    assert rounding(Weight.of(values.to("meta")), *rest).nbytes == weight.nbytes


def test_int4_beats_plain_rounding():
    values = matrix(64, 512)
    groups = values.float().unflatten(1, (-1, 32))
    steps = groups.abs().amax(-1, True) / 7
    plain = Weight.of(((groups / steps).round() * steps).flatten(1))
    weight = Rounding("int4", "decoder", NARROW)(Weight.of(values), GATE, None, kernels())
    assert error(weight, values) < 0.85 * error(plain, values)


@pytest.mark.parametrize(
    ("part", "hidden", "layer", "format"),
    [
        ("decoder", WIDE, "layers.0.mlp.down_proj", "int4"),
        ("decoder", WIDE, "lm_head", "int8"),
        ("decoder", NARROW, "layers.0.mlp.down_proj", "int8"),
        ("decoder", NARROW, "layers.0.mlp.experts.3.down_proj", "int4"),
        ("tower", WIDE, GATE, "int8"),
    ],
)
def test_int4_keeps_sensitive_layers_in_8_bits(part, hidden, layer, format):
    weight = Rounding("int4", part, hidden)(Weight.of(matrix(4, 64)), layer, None, kernels())
    assert weight.format == format


def test_int16_changes_only_values_far_below_their_rows_largest():
    values, wanting = matrix(40, 300), kernels(prefers_int16=True)
    values[0], values[1, 0] = 0, 4
    weight = Rounding()(Weight.of(values), GATE, None, wanting)
    large = values.abs() >= values.abs().amax(1, True) / 32
    assert weight.format == "int16"
    assert torch.equal(weight.dense(torch.bfloat16)[large], values[large])
    assert error(weight, values) < 1e-4
    assert Rounding()(Weight.of(values), "embed_tokens", None, wanting).format == "float"


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_workers_with_different_threads_round_alike(quantization):
    def rounded(threads):
        torch.set_num_threads(threads)
        rounding, mixing = Rounding(quantization, "decoder", NARROW), kernels(rounds_inputs=True)
        return rounding(Weight.of(matrix(700, 576)), GATE, None, mixing).dense(torch.float32)

    before = torch.get_num_threads()
    try:
        assert torch.equal(rounded(1), rounded(3))
    finally:
        torch.set_num_threads(before)
