import pytest
import torch

from dynamo_mm.kernels import AttentionBatch, gathering
from tests.kernels.oracle import (
    LONG,
    Sequences,
    assert_close,
    place,
    plain_attention,
    randn,
    random_rotary,
)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "norm"),
    [
        (3, 1, 64, 32, None),
        (2, 2, 16, 16, "rms"),
        (7, 1, 80, 128, None),
        (4, 2, 8, 4, "layer"),
        (2, 1, 72, 32, "rms"),
        (2, 1, 32, 7, None),
        (1, 1, 128, 48, None),
        (2, 1, 256, 32, "rms"),
        (2, 1, 512, 32, "rms"),
    ],
)
def test_mixed_steps_match_plain_attention(kernels, heads, kv_heads, head_dim, block_size, norm):
    sequences = Sequences(kernels, [LONG, 7, 2], heads, kv_heads, head_dim, block_size, norm)
    outputs = sequences.run([35, 5, 0], [LONG - 37, 1, 1], [1, 1, 0], [1, 0, 1])
    for actual, expected in zip(outputs, sequences.expected, strict=True):
        assert_close(actual, expected)
    written = ~sequences.pool.isnan()
    assert written.sum() == written[:, 1].sum() == (LONG + 7 + 2) * 2 * kv_heads * head_dim


@pytest.mark.parametrize(("head_dim", "block_size"), [(64, 32), (48, 16), (72, 32), (6, 7)])
def test_8_bit_kv_is_close_to_plain_attention(kernels, head_dim, block_size):
    if not kernels.narrow_kv:
        pytest.skip("the engine refuses it")
    sequences = Sequences(kernels, [LONG, 7, 2], 4, 2, head_dim, block_size)
    for qkv in sequences.qkv:
        # Each token has a scale of its own.
        qkv[:, 6 * head_dim :] *= 2.0 ** torch.randint(-6, 1, (len(qkv), 1))
        qkv[1, 4 * head_dim :] = 0
    outputs = sequences.narrowed().run([35, 5, 0], [LONG - 37, 1, 1], [1, 1, 0], [1, 0, 1])
    for actual, qkv, rotary in zip(outputs, sequences.qkv, sequences.rotary, strict=True):
        expected = plain_attention(qkv, rotary, 4, 2, head_dim**-0.5, True)
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.mean() < 0.012
        assert errors.max() < 0.04


@pytest.mark.parametrize("block_size", [4, 16])
def test_sequences_that_decode_together_see_only_their_own_contexts(
    kernels, block_size, monkeypatch
):
    monkeypatch.setattr(gathering, "_GROUP_TOKENS", 48)
    lengths = [5, 8, 6, 6, 3, 9]
    sequences = Sequences(kernels, lengths, 4, 2, 16, block_size)
    outputs = sequences.run([length - 2 for length in lengths], [1] * 6, [1] * 6)
    for actual, expected in zip(outputs, sequences.expected, strict=True):
        assert_close(actual, expected)


def test_padding_rows_of_a_graph_batch_write_nothing(kernels):
    sequences = Sequences(kernels, [21], 4, 2, 16, 16)
    sequences.run([20])
    batch = AttentionBatch.for_graph(3, 144, 16, kernels.device)
    address = batch.table.data_ptr()
    batch.refill([1, 1, 1], [[0], [1], [2]])
    batch.refill([21], sequences.tables)
    qkv, rotary = (part[0][20:].repeat(3, 1) for part in (sequences.qkv, sequences.rotary))
    out = sequences.attention(
        place(kernels, qkv), rotary.to(kernels.device), sequences.pool, 1, batch
    )
    assert_close(out[:1], sequences.expected[0][20:])
    assert not out[1:].any()
    assert (~sequences.pool.isnan()).sum() == 21 * 2 * 2 * 16
    assert batch.table.data_ptr() == address


def test_sharp_scores_do_not_overflow(kernels):
    qkv = randn(LONG, 48, scale=30)
    out = kernels.dense_attention(place(kernels, qkv), 1, [LONG])
    assert_close(out, plain_attention(qkv, None, 1, 1, 0.25, False), 0.02)


@pytest.mark.parametrize(
    ("head_dim", "rotated"), [(64, False), (72, False), (80, True), (6, True), (5, False)]
)
def test_dense_attention_stays_within_segments(kernels, head_dim, rotated):
    lengths = [LONG, 1, 0, 6]
    qkv = randn(sum(lengths), 3 * 2 * head_dim)
    rotary = random_rotary(len(qkv), head_dim) if rotated else None
    angles = rotary.split(lengths) if rotated else [None] * len(lengths)
    expected = [
        plain_attention(part, angle, 2, 2, head_dim**-0.5, False)
        for part, angle in zip(qkv.split(lengths), angles, strict=True)
    ]
    rotary = rotary.to(kernels.device) if rotated else None
    out = kernels.dense_attention(place(kernels, qkv), 2, lengths, rotary)
    assert_close(out, torch.cat(expected))


@pytest.mark.parametrize(("query_len", "blocks"), [(10, [0, 1, 2]), (1, [0, 1])])
def test_a_batch_refuses_an_impossible_sequence(query_len, blocks):
    with pytest.raises(ValueError, match="context of 9"):
        AttentionBatch.build([query_len], [9], [blocks], 4, "cpu")


@pytest.mark.parametrize(("block", "layer"), [(2, 0), (-1, 0), (0, 1)])
def test_native_attention_refuses_to_leave_the_pool(native, block, layer):
    pool = torch.zeros(2, 1, 2, 1, 16, 16, dtype=torch.bfloat16)
    batch = AttentionBatch.build([1], [1], [[block]], 16, "cpu")
    with pytest.raises((IndexError, ValueError), match="pool"):
        native.attention(1, 1, 16, 1.0)(randn(1, 48).bfloat16(), None, pool, layer, batch)
