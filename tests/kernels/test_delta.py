import pytest
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import STATES, AttentionBatch
from dynamo_mm.kernels.delta import DeltaShape
from tests.kernels.oracle import LONG, assert_close, place, randn

SHAPE = DeltaShape(key_heads=2, sharing=2, key_dim=32, value_dim=64, conv_kernel=4)


class Recurrences:
    """Sequences that each move between two slots of a pool, which starts out as garbage."""

    def __init__(self, kernels, lengths, shape=SHAPE):
        self.kernels, self.shape, heads = kernels, shape, shape.value_heads
        self.tensors = [
            randn(sum(shape.widths[:3]), shape.conv_kernel, scale=0.5),
            torch.linspace(-6, 4, heads),  # from heads that keep all to those that keep nothing
            randn(heads),
            1 + randn(shape.value_dim, scale=0.2),
        ]
        self.rule = kernels.delta_rule(shape, *(t.to(kernels.device) for t in self.tensors), 1e-6)
        self.x = [randn(length, sum(shape.widths)) for length in lengths]
        self.rates = [randn(length, 2 * heads, scale=2) for length in lengths]
        size = 2 * len(lengths) + 1, 2, shape.key_heads, sum(shape.state_parts)
        self.pool = torch.full(size, torch.nan, device=kernels.device)
        self.restart()

    def restart(self):
        self.done, self.slots = [0] * len(self.x), [-1] * len(self.x)

    def step(self, counts, *, in_place=False):
        """Each sequence's outputs."""
        active = [n for n, count in enumerate(counts) if count]
        spans = {n: slice(self.done[n], self.done[n] + counts[n]) for n in active}
        tables = [
            [self.slots[n], 2 * n + (self.slots[n] == 2 * n and not in_place)] for n in active
        ]
        ends, device = [spans[n].stop for n in active], self.kernels.device
        batch = AttentionBatch.build([counts[n] for n in active], ends, tables, STATES, device)
        x, rates = (torch.cat([part[n][spans[n]] for n in active]) for part in (self.x, self.rates))
        out = self.rule(place(self.kernels, x), rates.to(device), self.pool, 1, batch)
        for n, end, (_, target) in zip(active, ends, tables, strict=True):
            self.done[n], self.slots[n] = end, target
        return out.split(counts)

    def run(self, *steps, **options):
        self.restart()
        outputs = [self.step(counts, **options) for counts in steps]
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

    def expected(self, number):
        """Token by token, in float64."""
        shape, (taps, log_rate, step_bias, gain) = self.shape, (t.double() for t in self.tensors)
        inputs, gates = self.x[number].double().split([len(taps), shape.widths[-1]], dim=1)
        padded = F.pad(inputs.T, (shape.conv_kernel - 1, 0))
        q, k, v = F.silu(F.conv1d(padded, taps[:, None], groups=len(taps))).T.split(
            shape.widths[:3], 1
        )
        q, k = (
            F.normalize(y.unflatten(1, (shape.key_heads, -1)), dim=2).repeat_interleave(
                shape.sharing, 1
            )
            for y in (q, k)
        )
        v, (b, a) = v.unflatten(1, (shape.value_heads, -1)), self.rates[number].double().chunk(2, 1)
        matrix, rows = v.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim), []
        for t in range(len(v)):
            matrix *= torch.exp(-log_rate.exp() * F.softplus(a[t] + step_bias))[:, None, None]
            written = b[t].sigmoid()[:, None, None] * (v[t, :, None] - k[t, :, None] @ matrix)
            matrix += k[t, :, :, None] * written
            y = (q[t, :, None] @ matrix) / shape.key_dim**0.5
            rows.append(F.rms_norm(y, gain.shape, gain, 1e-6).flatten())
        return (torch.stack(rows) * F.silu(gates)).float()


@pytest.mark.parametrize("in_place", [False, True])
def test_chunks_of_several_sequences_follow_the_rule(kernels, in_place):
    sequences = Recurrences(kernels, [LONG + 4, 6, 3])
    outputs = sequences.run([2, 1, 0], [LONG, 2, 1], [1, 2, 1], [1, 1, 1], in_place=in_place)
    for number, out in enumerate(outputs):
        assert_close(out, sequences.expected(number), 1e-3 if out.dtype == torch.float32 else None)
    assert sequences.pool[:, 0].isnan().all()


@pytest.mark.parametrize(
    "shape", [DeltaShape(1, 3, 64, 32, 2), DeltaShape(3, 1, 12, 52, 5)], ids=["narrow", "ragged"]
)
def test_other_shapes(kernels, shape):
    sequences = Recurrences(kernels, [9], shape)
    (out,) = sequences.run([3], [1], [5])
    assert_close(out, sequences.expected(0), 1e-3 if out.dtype == torch.float32 else None)


def test_a_step_may_be_repeated(kernels):
    sequences = Recurrences(kernels, [8])
    sequences.step([5])
    (first,) = sequences.step([3])
    sequences.done, sequences.slots = [5], [0]
    assert torch.equal(sequences.step([3])[0], first)


def test_padding_gives_zeros_and_leaves_the_states(kernels):
    sequences = Recurrences(kernels, [4])
    sequences.step([3])
    before = sequences.pool[0].clone()
    batch = AttentionBatch.for_graph(3, 8, STATES, kernels.device)
    batch.refill([4], [[0, 1]])
    x, rates = (part[0][3:].repeat(3, 1) for part in (sequences.x, sequences.rates))
    out = sequences.rule(place(kernels, x), rates.to(kernels.device), sequences.pool, 1, batch)
    assert_close(out[0], sequences.expected(0)[3], 2e-2)
    assert not out[1:].any()
    assert torch.equal(sequences.pool[0, 1], before[1])


@pytest.mark.parametrize("shape", [SHAPE, DeltaShape(3, 2, 12, 53, 3)], ids=["whole", "ragged"])
def test_the_bits_depend_on_neither_batch_nor_chunks_nor_threads(native, set_threads, shape):
    sequences = Recurrences(native, [70, 5], shape)
    set_threads(1)
    alone, _ = sequences.run([70, 0])
    state = sequences.pool[sequences.slots[0], 1].clone()
    set_threads(3)
    for steps in ([[1, 0]] * 70, [[2, 3], [33, 1], [35, 1]]):
        assert torch.equal(sequences.run(*steps)[0], alone)
        assert torch.equal(sequences.pool[sequences.slots[0], 1], state)


@pytest.mark.parametrize("slots", [[0, 3], [3, 0], [0, -1]])
def test_a_slot_outside_the_pool_is_refused(native, slots):
    sequences = Recurrences(native, [1])
    batch = AttentionBatch.build([1], [2], [slots], STATES, "cpu")
    with pytest.raises(IndexError, match="outside the pool"):
        sequences.rule(place(native, sequences.x[0]), sequences.rates[0], sequences.pool, 1, batch)
