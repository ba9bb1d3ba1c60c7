import pytest
import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.control.ray.resources import fits_on
from dynamo_mm.errors import StartupError
from dynamo_mm.workers import trtllm_actor
from dynamo_mm.workers.actor import WorkerActor
from dynamo_mm.workers.device import choose_device
from dynamo_mm.workers.rank_actors import FollowerActor, LeaderActor
from dynamo_mm.workers.spec import WorkerSpec


@pytest.fixture(autouse=True)
def without_a_driver(monkeypatch):
    def complain():
        raise RuntimeError("Found no NVIDIA driver\non your system.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", complain)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)


def test_the_cause_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(StartupError, match=r"DEVICES='7' \(Found no NVIDIA driver on your system"):
        choose_device(0.5)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(StartupError, match=r"built without CUDA.*--gpus 0"):
        choose_device(1)


@pytest.mark.parametrize(
    ("kind", "load"),
    [
        (WorkerActor, "_load"),
        (LeaderActor, "_load"),
        (FollowerActor, "_load_shard"),
        (trtllm_actor.TrtllmActor, "_load"),
    ],
)
def test_every_kind_of_actor_refuses_before_it_looks_for_the_model(
    kind, load, monkeypatch, tmp_path
):
    monkeypatch.setattr(trtllm_actor, "find_spec", lambda _: True)
    actor, engine = object.__new__(kind), EngineConfig()
    actor._threads = torch.get_num_threads()
    actor._spec = WorkerSpec(
        "worker", "decode", ("decode",), str(tmp_path), engine, False, None, None, 1.0, 0, False
    )
    with pytest.raises(StartupError, match="it was given a GPU"):
        getattr(actor, load)()


@pytest.mark.parametrize(
    ("gpus", "shares", "fits"),
    [
        (0, [0.0, 0.0], True),
        (1, [0.3333] * 3, True),
        (1, [0.1] * 10, True),
        (2, [0.4, 0.4, 0.6, 0.6], True),
        (2, [0.6] * 3, False),
        (4, [0.5, 3, 0.5], True),
        (4, [0.5, 4], False),
    ],
)
def test_shares_fit_only_where_each_has_one_gpu(gpus, shares, fits):
    assert fits_on(gpus, shares) == fits
