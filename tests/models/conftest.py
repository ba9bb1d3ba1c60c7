from functools import cache

import pytest

from tests.models.driver import Driver
from tests.support.oracle import one_thread


@pytest.fixture(scope="package", autouse=True)
def single_threaded():
    with one_thread():
        yield


@pytest.fixture(scope="session")
def driver(checkpoint):
    return cache(lambda family: Driver(checkpoint(family)))
