import dataclasses

import numpy as np
import pytest
import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.cache.memory import GIB
from dynamo_mm.engine.decode_graphs import DecodeGraphs
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.errors import StartupError
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.messages import Compute, Output
from dynamo_mm.protocol.request import Generate, Prompt, Sampling
from dynamo_mm.transfer.interface import NoTransport

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(
    ("settings", "host_bytes", "cause"),
    [
        ({}, 1000, "too little memory: a worker needs"),
        ({"kv_max_bytes": 8 * GIB}, 4 * GIB, "kv_cache_config asks for 8.0 GiB"),
        ({"kv_max_bytes": 1}, GIB, "no room for a single block"),
        ({"kv_max_tokens": 64, "max_seq_len": 65}, GIB, "has room for 64 tokens"),
        ({"max_seq_len": 10**6}, GIB, "the model takes 4096"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(model, settings, host_bytes, cause):
    with pytest.raises(StartupError, match=cause):
        load(model, EngineConfig(**settings), Needs(host_bytes=host_bytes), CPU)


def test_default_pools_shrink_to_the_memory_that_there_is(model):
    loaded = load(model, EngineConfig(), Needs(host_bytes=GIB // 2), CPU)
    assert GIB // 8 < loaded.pools[0].nbytes + loaded.embeddings.nbytes < GIB // 2


def test_a_worker_loads_only_its_own_part(model):
    encoder = load(model, EngineConfig(), Needs(decoder=False), CPU)
    assert (encoder.decoder, encoder.pools, encoder.max_seq_len) == (None, (), 0)
    assert load(model, EngineConfig(), Needs(tower=False), CPU).tower is None


def answers(loaded):
    engine = TorchEngine(loaded, lambda _: NoTransport())
    for job in range(5):
        prompt = Prompt(np.arange(20, 30 + 9 * job, dtype=np.int32))
        engine.submit(
            Compute(str(job), str(job), prompt, Generate(Sampling(8 + 7 * job, logprobs=0)))
        )
    tokens = {}
    while engine.wait(0):
        for event in engine.step().events:
            if isinstance(event, Output):
                tokens.setdefault(event.job, []).append(event.token.logprob)
    return [logprob for job in sorted(tokens) for logprob in tokens[job]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("family", ["smolvlm", "mistral", "llama4", "nemotron_h_omni"])
def test_padded_graphs_and_overlapped_steps_change_no_answer(checkpoint, family, device):
    model = open_model(checkpoint(family))
    config = EngineConfig(dtype="float32", kv_max_tokens=1024)
    plain = load(model, config, Needs(), CPU)
    tuned = load(model, config, Needs(), torch.device(device))
    if device == "cpu":
        with torch.inference_mode():
            graphs = DecodeGraphs(tuned.decoder, tuned.pools, model.shape, [1, 4], 256, lambda f: f)
        tuned = dataclasses.replace(tuned, graphs=graphs, overlap=True)
    wanted = answers(plain)
    assert len(wanted) == 110
    assert answers(tuned) == pytest.approx(wanted, abs=1e-3)
