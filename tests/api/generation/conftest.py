from contextlib import ExitStack
from functools import cache

import pytest

from tests.api.generation.harness import FAMILY, serving
from tests.support.local import TOPOLOGIES


@pytest.fixture(scope="package")
def api_for(checkpoint):
    with ExitStack() as stack:
        yield cache(lambda topology: stack.enter_context(serving(checkpoint(FAMILY), topology)))


@pytest.fixture(params=TOPOLOGIES)
def api(api_for, request):
    served = api_for(request.param)
    yield served
    served.deployment.wait_drained()


@pytest.fixture
def reference(api_for):
    return api_for("aggregated")


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
