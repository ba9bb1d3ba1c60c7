"""What a model leaves for the next one on its host."""

from types import SimpleNamespace

import pytest
import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.control.workers import WorkerPool
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.errors import ShortageError, StartupError
from dynamo_mm.models.loading import cache
from dynamo_mm.models.registry import open_model

CPU = torch.device("cpu")


def test_mapped_weights_count_once_though_the_system_calls_them_free(checkpoint):
    config = EngineConfig(dtype="bfloat16", kv_max_tokens=64)
    cache.mapped_files.clear()
    engine = load(open_model(checkpoint("llama")), config, Needs(), CPU).describe("")
    ((_, weights),) = engine.mapped_files

    def worker(node):
        restarter = SimpleNamespace(placements=[SimpleNamespace(node_id=node)])
        return SimpleNamespace(endpoint=SimpleNamespace(engine=engine), restarter=restarter)

    pool = WorkerPool(0, None, (), None, lambda: [worker("a"), worker("a"), worker("b")], None)
    assert pool.promised_on("a") == 2 * engine.cache_bytes + weights


def test_a_context_that_does_not_fit_is_a_shortage_unless_a_setting_limits_it(checkpoint):
    model = open_model(checkpoint("llama"))
    config = EngineConfig(dtype="float32", max_seq_len=model.shape.max_positions)
    room = (1 << 28) + model.weight_bytes("decoder", torch.float32, None) + 100_000
    with pytest.raises(ShortageError, match="has room for"):
        load(model, config, Needs(host_bytes=room), CPU)
    with pytest.raises(StartupError, match="has room for") as caught:
        load(model, EngineConfig(max_seq_len=config.max_seq_len, kv_max_tokens=64), Needs(), CPU)
    assert not isinstance(caught.value, ShortageError)
