from dataclasses import replace

import pytest
import torch

from dynamo_mm.kernels.weight import MIDDLE, Weight, pack_nibbles

OUTPUTS, INPUTS = 5, 27
FORMATS = [("int4", False), ("int4", True), ("int8", False), ("int8", True), ("fp8", False)]
every_format = pytest.mark.parametrize(("format", "has_zeros"), FORMATS)


def example(format, has_zeros, group=8):
    """A weight, and its values worked out one column at a time."""
    top = {"int4": 16, "int8": 256, "fp8": 120}[format]
    levels = torch.randint(top, (OUTPUTS, INPUTS), dtype=torch.uint8)
    scales = torch.randn(OUTPUTS, -(-INPUTS // group))
    zeros = torch.randint(top, scales.shape, dtype=torch.uint8) if has_zeros else None
    numbers = (levels.view(torch.float8_e4m3fn) if format == "fp8" else levels).float()
    values = torch.empty(OUTPUTS, INPUTS)
    for column in range(INPUTS):
        zero = zeros[:, column // group] if has_zeros else MIDDLE.get(format, 0)
        values[:, column] = (numbers[:, column] - zero) * scales[:, column // group]
    data = pack_nibbles(levels) if format == "int4" else levels
    return Weight(format, data, INPUTS, scales, zeros, group), values


def on_meta(weight):
    return weight.to(torch.device("meta"), torch.float32)


def holds(weight, values):
    return torch.equal(weight.dense(torch.float32), values)


def test_the_first_nibble_is_the_low_one():
    assert pack_nibbles(torch.tensor([[1, 2, 3]], dtype=torch.uint8)).tolist() == [[0x21, 0x03]]


@every_format
def test_values_rows_and_factors(format, has_zeros):
    weight, values = example(format, has_zeros)
    rows, factors = torch.tensor([4, 0, 4]), torch.tensor([1, -2, 0, 0.5, 4])
    assert holds(weight, values)
    assert holds(weight.take_outputs(rows), values[rows])
    assert holds(weight.take_outputs(rows[:0]), values[:0])
    assert holds(weight.scaled(factors), values * factors[:, None])
    assert on_meta(weight).take_outputs(rows).nbytes == weight.take_outputs(rows).nbytes


@every_format
@pytest.mark.parametrize(
    "part", [range(13), range(16, 27), range(9, 14), range(12, 26), range(3, 20)]
)
def test_any_run_of_inputs_can_be_taken(format, has_zeros, part):
    weight, values = example(format, has_zeros)
    assert holds(weight.take_inputs(part), values[:, part])
    assert on_meta(weight).take_inputs(part).nbytes == weight.take_inputs(part).nbytes


@every_format
def test_parts_with_other_groups_and_zeros_join(format, has_zeros):
    examples = [
        example(format, False, 8),
        example(format, has_zeros, 12),
        example(format, False, 27),
    ]
    parts, values = zip(*examples, strict=True)
    joined = Weight.join(parts)
    assert holds(joined, torch.cat(values))
    assert joined.group == 4
    assert Weight.join([on_meta(part) for part in parts]).nbytes == joined.nbytes


def test_shuffled_columns_return_to_their_inputs_and_join_only_their_like():
    weight, values = example("int4", True)
    shuffled = replace(weight, order=torch.arange(INPUTS).roll(1))
    assert holds(Weight.join([shuffled, shuffled]), values.roll(-1, 1).repeat(2, 1))
    for other in (weight, replace(weight, order=torch.arange(INPUTS).roll(2))):
        with pytest.raises(ValueError, match="order of their inputs"):
            Weight.join([shuffled, other])
    with pytest.raises(ValueError, match="cannot be divided"):
        shuffled.take_inputs(range(8))
