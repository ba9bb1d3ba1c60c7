from functools import cache

import pytest

from tests.support.nemotron_oracle import ORACLES
from tests.support.oracle import Oracle
from tests.support.tiny_models import build_tiny


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DYNAMO_MM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    return cache(lambda family: build_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return cache(lambda family: ORACLES.get(family, Oracle)(checkpoint(family)))


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Engines in this process take drafts for nearly free, whatever the clock says."""
    from dynamo_mm.engine.drafts.cost import StepCost

    def observe(cost, drafted, seconds):
        cost.share, cost.plain_seconds = 0.002, 1.0

    monkeypatch.setattr(StepCost, "observe", observe)
