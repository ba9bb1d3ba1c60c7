"""A deployment that belongs to a Python program."""

import atexit
import os
from contextlib import ExitStack
from typing import Any

from dynamo_mm.client.client import Client
from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.config.flags import read_keywords
from dynamo_mm.control.deployment import Deployment


class LLM(Client):
    """Starts workers and a frontend, and returns when they can serve, or raises `StartupError`.

    `settings` are the flags of `dynamo-mm serve`, with underscores. Closing it ends them all.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        workers: int | None = None,
        encode: int | None = None,
        prefill: int | None = None,
        decode: int | None = None,
        timeout: float = 3600,
        **settings: Any,
    ) -> None:
        # The program is the only client, unless it listens on a host of its choice.
        own = {"queue_timeout": timeout, "enable_mm_embeds": "host" not in settings}
        counts = {"workers": workers, "encode": encode, "prefill": prefill, "decode": decode}
        config = read_keywords({**own, "model": model, **counts, **settings})
        with ExitStack() as stack:
            self._deployment = stack.enter_context(Deployment(config))
            super().__init__(self._deployment.url, api_key=config.frontend.api_key, timeout=timeout)
            self._stack = stack.pop_all()
        atexit.register(self.close)

    def scale(
        self,
        *,
        workers: int | None = None,
        encode: int | None = None,
        prefill: int | None = None,
        decode: int | None = None,
    ) -> None:
        """Resize roles that it was started with. No request is dropped."""
        self._check_open()
        counts = {"aggregated": workers, "encode": encode, "prefill": prefill, "decode": decode}
        self._deployment.scale({role: n for role, n in counts.items() if n is not None})

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._stack:
            super().close()
