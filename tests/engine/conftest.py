import pytest

from dynamo_mm.models.registry import open_model


@pytest.fixture(scope="session")
def model(checkpoint):
    return open_model(checkpoint("smolvlm"))
