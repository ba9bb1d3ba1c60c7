import asyncio
from dataclasses import fields
from functools import cache

import pytest
import uvloop

from dynamo_mm.config.frontend import FrontendConfig, MediaPolicy
from dynamo_mm.media.pipeline import MediaCommons, MediaPipeline
from dynamo_mm.media.uuids import Uuids
from dynamo_mm.models.registry import open_model
from tests.media.harness import Client
from tests.support.media import MediaServer


@pytest.fixture(scope="session")
def tiny(checkpoint):
    """Gives a family's model and adapter."""

    @cache
    def load(family):
        model = open_model(checkpoint(family))
        return model, model.load_adapter(model.load_tokenizer())

    return load


@pytest.fixture
def start(tiny, own_desks):
    """Starts a pipeline with these server settings."""
    pipelines = []

    def start(
        family="smolvlm", adapter=None, towers_on_gpu=lambda: False, commons=None, **settings
    ):
        names = {field.name for field in fields(MediaPolicy)} & settings.keys()
        policy = MediaPolicy(**{name: settings.pop(name) for name in names})
        config = FrontendConfig("tiny", media=policy, **settings)
        model, own = tiny(family)
        commons = commons or MediaCommons(uuids=Uuids(own_desks().obey))
        pipelines.append(MediaPipeline(config, model, adapter or own, towers_on_gpu, commons))
        return Client(pipelines[-1], runner)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield start
        for pipeline in pipelines:
            runner.run(pipeline.close())


@pytest.fixture
def client(start):
    return start()


@pytest.fixture
def server():
    with MediaServer() as server:
        yield server
