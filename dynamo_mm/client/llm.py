"""A deployment that belongs to a Python program."""

import argparse
import atexit
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from dynamo_mm.cli.serve_flags import FLAGS
from dynamo_mm.cli.serve_options import deployment_config
from dynamo_mm.client.client import Client
from dynamo_mm.cluster.deployment import Deployment
from dynamo_mm.config.deployment import DEFAULT_MODEL, DeploymentConfig
from dynamo_mm.config.values import suggestion

_KEYWORDS = {flag.names[0][2:].replace("-", "_"): flag for flag in FLAGS.values()}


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
        own = {"port": 0, "queue_timeout": timeout, "enable_mm_embeds": "host" not in settings}
        counts = {"workers": workers, "encode": encode, "prefill": prefill, "decode": decode}
        config = config_from({**own, "model": model, **counts, **settings})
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


def config_from(settings: Mapping[str, Any]) -> DeploymentConfig:
    """Keywords go the way that flags go, so that both get the same checks."""
    args = argparse.Namespace(**dict.fromkeys(FLAGS))
    for name, value in settings.items():
        if name not in _KEYWORDS:
            raise TypeError(f"LLM has no setting {name}{suggestion(name, _KEYWORDS)}")
        flag = _KEYWORDS[name]
        if not flag.metavar and value not in (True, False, None):
            raise TypeError(f"{name} must be True or False")
        if value is None or (not flag.metavar and not value):
            continue
        if flag.repeats:
            setattr(args, flag.field, _texts(value, "=" if name == "labels" else ":"))
        else:
            setattr(args, flag.field, json.dumps(value) if isinstance(value, dict) else str(value))
    return deployment_config(args)


def _texts(value: Any, joint: str) -> list[str]:
    if isinstance(value, Mapping):
        return [
            f"{key}{':' if isinstance(item, Mapping) else joint}{text}"
            for key, item in value.items()
            for text in _texts(item, joint)
        ]
    return [str(item) for item in (value if isinstance(value, (list, tuple, set)) else [value])]
