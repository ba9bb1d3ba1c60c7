import pytest

from tests.support.asking import ask, question
from tests.support.local import local_deployment

FAMILY = "qwen3_vl"  # three position axes, and embeddings for more than one layer
QUESTIONS = [
    question("What is in the two pictures? " * 6, 1, 2),
    question("Hello"),
    question("?", 3),
]
LONG_ANSWER = 200


@pytest.fixture(scope="package")
def expected(checkpoint):
    """The unsharded engine's answers to QUESTIONS, and a long one to the first."""
    with local_deployment(checkpoint(FAMILY)) as deployment:
        answers = [ask(deployment.client, messages) for messages in QUESTIONS]
        return answers, ask(deployment.client, QUESTIONS[0], LONG_ANSWER)
