from functools import cache

import pytest

from tests.models.driver import Driver


@pytest.fixture(scope="session")
def driver(checkpoint):
    return cache(lambda family: Driver(checkpoint(family)))
