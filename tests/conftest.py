import secrets
import shutil
from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.nemotron_oracle import ORACLES
from tests.support.oracle import Oracle
from tests.support.tiny_models import build_tiny


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DYNAMO_MM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def _own_pages(tmp_path_factory):
    """A server finds nothing on disk that another test's servers have computed."""
    folder = tmp_path_factory.getbasetemp() / f"pages-{secrets.token_hex(8)}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DYNAMO_MM_DISK_CACHE_DIR", str(folder))
        yield
    shutil.rmtree(folder, ignore_errors=True)


pages_of_module = pytest.fixture(_own_pages, scope="module", autouse=True, name="pages_of_module")
pages_of_test = pytest.fixture(_own_pages, autouse=True, name="pages_of_test")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    return cache(lambda family: build_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return cache(lambda family: ORACLES.get(family, Oracle)(checkpoint(family)))


@pytest.fixture
def own_desks():
    """Opens a supervisor's desks, with a frontend's settings. They have their `.store`."""
    from dynamo_mm.api.desks import Desks
    from dynamo_mm.config.frontend import FrontendConfig
    from dynamo_mm.state.store import Store

    def open_desks(folder=None, **settings):
        config = FrontendConfig("tiny", **settings)
        desks = Desks(config, store := stack.enter_context(Store(folder, config)))
        desks.store = store
        return desks

    with ExitStack() as stack:
        yield open_desks


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Engines in this process take drafts for nearly free, whatever the clock says."""
    from dynamo_mm.engine.drafts.cost import StepCost

    def observe(cost, drafted, seconds):
        cost.share, cost.plain_seconds = 0.002, 1.0

    monkeypatch.setattr(StepCost, "observe", observe)


@pytest.fixture
def cheap_reads(monkeypatch):
    """Engines in this process find reading quicker than computing, whatever the clock says."""
    from dynamo_mm.engine.tiers.source import ReadRate

    monkeypatch.setattr(ReadRate, "_seconds_per_byte", lambda rate: 1e-15)
