from functools import cache

import pytest

from tests.support.nemotron_oracle import ORACLES
from tests.support.oracle import Oracle
from tests.support.tiny_models import build_tiny

# These start many processes, so they take turns. They are the longest group, and go first.
_WHOLE_SERVERS = ("deploy", "hosts", "parallel", "scaling", "serving")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share fixtures, so one process runs them all."""
    items.sort(key=lambda item: item.path.parent.name not in _WHOLE_SERVERS)
    for item in items:
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group("servers" if folder in _WHOLE_SERVERS else folder))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    return cache(lambda family: build_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return cache(lambda family: ORACLES.get(family, Oracle)(checkpoint(family)))
