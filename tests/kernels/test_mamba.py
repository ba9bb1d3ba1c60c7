import pytest
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import STATES, AttentionBatch
from dynamo_mm.kernels.mamba import MambaShape
from tests.kernels.oracle import assert_close, place, randn
from tests.kernels.test_delta import Recurrences

SHAPES = {"whole vectors": MambaShape(4, 80, 2, 32, 4), "ragged": MambaShape(3, 7, 1, 21, 2)}
LIMITS = (0.02, 3.0)
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


class Scans(Recurrences):
    def __init__(self, kernels, lengths, shape):
        self.kernels, self.shape = kernels, shape
        self.tensors = [
            randn(shape.conv_kernel, shape.conv_width, scale=0.5),
            randn(shape.conv_width, scale=0.3),
            torch.linspace(-6, 4, shape.heads),
            randn(shape.heads, scale=2),
            randn(shape.heads),
            1 + randn(shape.inner, scale=0.2),
        ]
        tensors = (tensor.to(kernels.device) for tensor in self.tensors)
        self.space = kernels.state_space(shape, *tensors, LIMITS, 1e-5)
        self.x = self.rates = [randn(length, sum(shape.widths)) for length in lengths]
        size = 2 * len(lengths) + 1, 2, sum(shape.state_parts)
        self.pool = torch.full(size, torch.nan, device=kernels.device)
        self.restart()

    def rule(self, x, rates, *cache):
        return self.space(x, *cache)

    def expected(self, number):
        """Token by token, in float64."""
        shape = self.shape
        taps, bias, log_rate, step_bias, skip, gain = (tensor.double() for tensor in self.tensors)
        gates, inputs, steps = self.x[number].double().split(shape.widths, dim=1)
        padded = F.pad(inputs.T, (shape.conv_kernel - 1, 0))
        mixed = F.silu(F.conv1d(padded, taps.T[:, None], bias, groups=len(bias))).T
        x = mixed[:, : shape.inner].unflatten(1, (shape.heads, -1))
        shared = mixed[:, shape.inner :].unflatten(1, (2, shape.groups, -1))
        writes, reads = shared.repeat_interleave(shape.heads // shape.groups, 2).unbind(1)
        matrix, rows = x.new_zeros(shape.heads, shape.head_dim, shape.state_size), []
        for t, step in enumerate(F.softplus(steps + step_bias).clamp(*LIMITS)):
            matrix *= torch.exp(-log_rate.exp() * step)[:, None, None]
            matrix += (step[:, None] * x[t])[:, :, None] * writes[t, :, None]
            rows.append(((matrix * reads[t, :, None]).sum(2) + skip[:, None] * x[t]).flatten())
        y = (torch.stack(rows) * F.silu(gates)).unflatten(1, (shape.groups, -1))
        return (F.rms_norm(y, y.shape[2:], eps=1e-5).flatten(1) * gain).float()


@every_shape
@pytest.mark.parametrize("in_place", [False, True])
def test_chunks_of_several_sequences_follow_the_rule(kernels, shape, in_place):
    sequences = Scans(kernels, [144, 6, 3], shape)
    outputs = sequences.run([2, 1, 0], [140, 2, 1], [1, 2, 1], [1, 1, 1], in_place=in_place)
    for number, out in enumerate(outputs):
        assert_close(out, sequences.expected(number), 1e-3 if out.dtype == torch.float32 else None)
    assert sequences.pool[:, 0].isnan().all()


@every_shape
def test_the_bits_depend_on_neither_batch_nor_chunks_nor_threads(native, set_threads, shape):
    sequences = Scans(native, [150, 5], shape)
    set_threads(1)
    alone, _ = sequences.run([150, 0])
    state = sequences.pool[sequences.slots[0], 1].clone()
    set_threads(3)
    for steps in ([[1, 0]] * 150, [[2, 3], [65, 1], [83, 1]]):
        for in_place in (False, True):
            assert torch.equal(sequences.run(*steps, in_place=in_place)[0], alone)
            assert torch.equal(sequences.pool[sequences.slots[0], 1], state)


def test_a_slot_outside_the_pool_is_refused(native):
    sequences = Scans(native, [1], SHAPES["ragged"])
    batch = AttentionBatch.build([1], [2], [[0, 3]], STATES, "cpu")
    with pytest.raises(IndexError, match="outside the pool"):
        sequences.space(place(native, sequences.x[0]), sequences.pool, 1, batch)
