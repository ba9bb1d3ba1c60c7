"""These tests run on TensorRT-LLM where it imports, and otherwise on the stand-in."""

import sys
from contextlib import ExitStack
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from dynamo_mm.config.frontend import MediaPolicy
from tests.support.local import local_deployment

STAND_IN = str(Path(__file__).parent / "stand_in")
_FRONTEND = {"media": MediaPolicy(enable_mm_embeds=True)}
IS_REAL = PathFinder.find_spec("tensorrt_llm") is not None
only_on_stand_in = pytest.mark.skipif(IS_REAL, reason="it reaches into the stand-in")


@pytest.fixture(scope="package")
def serving(checkpoint):
    """A context manager like `local_deployment`, whose options are arguments of `LLM`."""
    with pytest.MonkeyPatch.context() as patch:
        if not IS_REAL:
            patch.syspath_prepend(STAND_IN)
        from dynamo_mm.engine.trtllm.engine import TrtllmEngine

        def serve(family, topology="aggregated", **arguments):
            small = {"kv_cache_config": {"free_gpu_memory_fraction": 0.05}}
            return local_deployment(
                checkpoint(family),
                topology,
                frontend=_FRONTEND,
                load_engine=lambda on, role: TrtllmEngine(on.model, small | arguments, role),
            )

        yield serve
        for name in list(sys.modules):
            if not IS_REAL and name.startswith(("tensorrt_llm", "dynamo_mm.engine.trtllm")):
                del sys.modules[name]


@pytest.fixture(scope="package")
def trtllm(serving):
    """Deployments that tests share, by family and topology."""
    with ExitStack() as stack:
        yield cache(lambda *which: stack.enter_context(serving(*which)))


@pytest.fixture(scope="package")
def ours(checkpoint):
    """The same on our own engine, which other tests hold to transformers."""
    options = {"frontend": _FRONTEND}
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(local_deployment(checkpoint(name), **options)))


@pytest.fixture(params=["aggregated", "split"])
def topology(request):
    return request.param


def text(words):
    return {"type": "text", "text": words}


def url(source, kind="image_url", **fields):
    return {"type": kind, kind: {"url": source, **fields}}


def create(deployment, *parts, extra=None, **options):
    return deployment.client.chat.completions.create(
        messages=[{"role": "user", "content": list(parts) or "Hello"}],
        extra_body={"ignore_eos": True} | (extra or {}),
        **{"model": "test", "max_tokens": 12, "temperature": 0} | options,
    )


def answer(deployment, *parts, **options):
    reply = create(deployment, *parts, **options)
    choices = [(choice.message.content, choice.finish_reason) for choice in reply.choices]
    return choices, reply.usage.prompt_tokens, reply.usage.completion_tokens
