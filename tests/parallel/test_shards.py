import queue
from types import SimpleNamespace

import pytest
import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import select_kernels
from dynamo_mm.models.loading import weights
from dynamo_mm.models.lone_sequence import LoneSequence
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import PageRead, cache_region
from dynamo_mm.transfer.sharded import ShardedOffer, ShardedTransport
from tests.models.driver import pools_for
from tests.parallel.threads import CPU, on_every_rank
from tests.support.local import nixl_transport
from tests.support.tiny_models import FAMILIES

TOKENS = 20
KV = cache_region(0)


@torch.inference_mode()
def logits_of(model, dtype=torch.float32, quantization=None):
    shape = model.shape
    decoder = model.load_decoder(select_kernels(CPU, dtype), quantization)
    sequence = LoneSequence(decoder, pools_for(shape, TOKENS, 32, dtype, CPU))
    token_ids = torch.linspace(0, shape.vocab_size - 1, TOKENS).long()
    rows = torch.arange(TOKENS)
    noise = torch.randn(4, shape.embedding_width, generator=torch.Generator().manual_seed(0))
    media = (rows[3:7], noise.to(dtype)) if model.modalities else None
    return sequence.extend(token_ids, rows.repeat(shape.position_axes, 1), media, rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_give_the_whole_models_logits(checkpoint, family):
    model = open_model(checkpoint(family))
    for logits in on_every_rank(2, lambda ranks: logits_of(model.shard(ranks))):
        torch.testing.assert_close(logits, logits_of(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_three_ranks_divide_biases_and_widths_that_leave_a_remainder(tmp_path, tied):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=48,
        intermediate_size=50,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    whole = transformers.LlamaForCausalLM(config)
    for parameter in whole.parameters():
        parameter.data.normal_(std=0.3)
    whole.save_pretrained(tmp_path)
    expected = whole(torch.linspace(0, 100, TOKENS).long()[None]).logits[0]
    model = open_model(tmp_path)
    for logits in on_every_rank(3, lambda ranks: logits_of(model.shard(ranks))):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_sharding_costs_the_fast_kernels_little_accuracy(checkpoint, quantization, monkeypatch):
    monkeypatch.setattr(weights, "_SMALL_TABLE", 0)
    model = open_model(checkpoint("qwen3"))
    exact, fast = logits_of(model), (torch.bfloat16, quantization)
    logits, _ = on_every_rank(2, lambda ranks: logits_of(model.shard(ranks), *fast))
    assert (logits - exact).norm() < 2 * (logits_of(model, *fast) - exact).norm()


@pytest.mark.parametrize("family", ["llama", "llama4"])
def test_a_rank_loads_only_its_share(checkpoint, family):
    model = open_model(checkpoint(family))
    shard = model.shard(SimpleNamespace(rank=1, size=2))
    share = shard.weight_bytes("decoder", torch.float32)
    assert share / model.weight_bytes("decoder", torch.float32) == pytest.approx(0.5, abs=0.01)


def test_what_cannot_be_divided_is_refused_by_name(checkpoint, tmp_path):
    model = open_model(checkpoint("llama"))
    with pytest.raises(StartupError, match="cannot be 4: it must divide the 2 KV heads; use 1, 2"):
        model.shard(SimpleNamespace(rank=0, size=4))
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    with pytest.raises(StartupError, match="WhisperForConditionalGeneration cannot be sharded"):
        open_model(tmp_path, random_weights=True).shard(SimpleNamespace(rank=0, size=2))


def read(transport, offer):
    outcome = queue.SimpleQueue()
    transport.read(PageRead(offer, KV, 1, [2, 0]), outcome.put)
    return outcome.get(timeout=30)


@pytest.mark.parametrize(("senders", "readers"), [(2, 3), (3, 2), (2, 2)])
def test_each_rank_reads_its_own_heads_while_every_lease_holds(senders, readers):
    source = torch.randn(4, 2, 2, 6, 4, 8)
    pools = [part.contiguous() for part in source.chunk(senders, dim=3)]
    owners = [nixl_transport({KV: pool}) for pool in pools]
    offer = codec.encode(ShardedOffer(tuple(o.offer("job", KV, [0, 3, 1]) for o in owners)))
    targets = [torch.zeros(3, 2, 2, 6 // readers, 4, 8) for _ in range(readers)]
    transports = [
        ShardedTransport(nixl_transport, {KV: target}, rank, readers)
        for rank, target in enumerate(targets)
    ]
    try:
        assert all(read(transport, offer) for transport in transports)
        received = torch.cat(targets, dim=3)
        assert torch.equal(received[[2, 0]], source[[3, 1]])
        assert not received[1].any()
        owners[-1].revoke("job")
        assert read(transports[0], offer)
        assert not read(transports[-1], offer)
    finally:
        for transport in owners + transports:
            transport.close()
