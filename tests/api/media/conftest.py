from contextlib import ExitStack
from functools import cache

import pytest

from dynamo_mm.config.frontend import MediaPolicy
from tests.support.local import TOPOLOGIES, local_deployment
from tests.support.media import MediaServer
from tests.support.oracle import one_thread


@pytest.fixture(scope="package", autouse=True)
def single_threaded():
    with one_thread():
        yield


@pytest.fixture(scope="package")
def media_server():
    with MediaServer() as server:
        yield server


@pytest.fixture(scope="package")
def deploy(checkpoint, media_server):
    """Deployments that tests share. A test that needs cold caches takes a `salt`."""
    policy = MediaPolicy(enable_mm_embeds=True, allowed_media_domains=(media_server.host,))
    with ExitStack() as running:
        yield cache(
            lambda family, topology: running.enter_context(
                local_deployment(
                    checkpoint(family),
                    topology,
                    engine={"tokens_per_block": 16},
                    frontend={"media": policy},
                )
            )
        )


@pytest.fixture(params=TOPOLOGIES)
def topology(request):
    return request.param


@pytest.fixture
def salt(request):
    return request.node.name
