"""Whose fault a failure is. TensorRT-LLM raises one class for a request's and for its own."""

import asyncio
import re
from typing import Any

from tensorrt_llm import SamplingParams

from dynamo_mm.errors import RequestError

# What its checks of a request say.
_OWN_FAULT = re.compile(
    r"should not exceed|exceeds? (the )?max|default_max_tokens|token id out of range"
    r"|guided decoding error",
    re.IGNORECASE,
)
_PROBE_SECONDS = 120.0


class LibraryError(Exception):
    """TensorRT-LLM has failed as a whole, and not for one request."""


def refusal(error: Exception) -> RequestError:
    return RequestError(f"TensorRT-LLM refused the request: {' '.join(str(error).split())}")


async def explain(error: Exception, llm: Any) -> Exception:
    """A failed executor fails every request, so one of a single token tells."""
    if _OWN_FAULT.search(str(error)):
        return refusal(error)
    try:
        probe = llm.generate_async(
            {"prompt_token_ids": [0]},
            sampling_params=SamplingParams(max_tokens=1, detokenize=False),
        )
        await asyncio.wait_for(probe.aresult(), _PROBE_SECONDS)
    except Exception:
        return LibraryError(str(error))
    return RequestError(f"TensorRT-LLM failed on this request: {error}.", 503)
