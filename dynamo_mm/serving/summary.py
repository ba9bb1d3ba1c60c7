"""What is known of a request once it has ended, and its line in the log."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dynamo_mm.logs import about
from dynamo_mm.protocol.request import Sampling
from dynamo_mm.router.interface import Move, Trace
from dynamo_mm.serving.caller import Caller

log = logging.getLogger("dynamo_mm.requests")


@dataclass(frozen=True)
class Summary:
    id: str
    client_id: str
    endpoint: str
    model: str
    caller: Caller
    status: int
    reason: str
    arrived: float  # by `time.perf_counter`
    seconds: float
    first_token_seconds: float | None
    stages: Mapping[str, float]  # seconds, in the order in which they ran
    route: Trace  # of its first prompt
    moves: Sequence[Move]
    tokens: Mapping[str, int]  # prompt, cached and output
    sampling: Sampling | None
    finish_reasons: Sequence[str]

    def write_log(self) -> None:
        figures: dict[str, object] = {"status": self.status, "total_ms": round(self.seconds * 1000)}
        if self.first_token_seconds is not None:
            figures |= {
                "ttft_ms": round(self.first_token_seconds * 1000),
                "prompt_tokens": self.tokens["prompt"],
                "cached_tokens": self.tokens["cached"],
                "completion_tokens": self.tokens["output"],
                "prefill": self.route.prefill_worker_id,
                "decode": self.route.decode_worker_id,
                "migrations": len(self.moves),
            }
        whose = {"model": self.model, "tenant": self.caller.tenant[:128]}
        texts = whose | {"request_id": self.client_id, "error": self.reason}
        words = [f"{name}={figure}" for name, figure in figures.items()]
        # Quoting keeps a client's text on this one line.
        words += [f"{name}={json.dumps(text)}" for name, text in texts.items() if text]
        extra = about(
            self.id, **figures, **whose, client_request_id=self.client_id, error=self.reason
        )
        log.info(" ".join([self.id, *words]), extra=extra)
