"""One try at a request: its jobs on one decode worker and, if it is split, one prefill worker."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from dynamo_mm.errors import RequestError
from dynamo_mm.protocol import messages
from dynamo_mm.protocol.messages import Compute, JobEvent, Offer, Output
from dynamo_mm.protocol.request import (
    Export,
    Findings,
    Generate,
    Inspection,
    Pool,
    Prompt,
    Sampling,
    Speak,
    Task,
    Token,
)
from dynamo_mm.router.asset_relay import AssetRelay
from dynamo_mm.router.borrowing import Borrowing
from dynamo_mm.router.interface import Trace
from dynamo_mm.router.peer import PeerJob
from dynamo_mm.router.policy import Demand, Pick


@dataclass(eq=False)
class Continuation:
    index: int
    sampling: Sampling
    output: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Itinerary:
    decode: Pick
    prefill: Pick | None  # None where the decode worker computes the prompt
    demand: Demand
    cache_keys: Sequence[bytes]


class Attempt:
    """The first choice receives the KV. The others find its blocks in the decode worker's cache.

    A prompt that is pooled or spoken has no choices, and one job.
    """

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        inspection: Inspection | None,
        choices: Sequence[Continuation],
        route: Itinerary,
        relay: AssetRelay,
        trace: Trace,
        on_token: Callable[[Continuation, Token], None],
        on_findings: Callable[[Findings], None],
        on_fault: Callable[[RequestError], None],
    ) -> None:
        self.relay = relay
        self._trace = trace
        self._request_id = request_id
        self._prompt = prompt
        self._on_token = on_token
        self._on_findings = on_findings
        self._on_fault = on_fault
        self._sent_at = time.monotonic()
        self._started: messages.Started | None = None
        self._media_seconds = 0.0
        self._prefilled_at: float | None = None
        self._borrowing: Borrowing | None = None

        decode, prefill = route.decode, route.prefill
        self._jobs = {
            choice: decode.peer.open(partial(self._on_decode_event, choice)) for choice in choices
        }
        self._unsent = list(choices)
        leader = self._jobs[choices[0]] if choices else decode.peer.open(self._on_event)
        self._leader = self._prompt_job = leader
        decode.peer.expect(leader, 0.0 if prefill else decode.cost, route.cache_keys)
        task: Task
        if isinstance(inspection, Pool | Speak):
            task = inspection
        else:
            first: Generate | Export = Export(choices[0].sampling)
            if prefill:
                self._prompt_job = prefill.peer.open(self._on_event)
                prefill.peer.expect(self._prompt_job, prefill.cost, route.cache_keys)
            else:
                first = Generate(self._unsent.pop(0).sampling)
            task = replace(inspection, then=first) if inspection else first
        begin = partial(self._begin, task, choices[0].output if choices else ())
        if lender := (prefill or decode).lender:
            self._borrowing = Borrowing(lender, request_id, route.demand, begin)
        else:
            begin(b"")

    @property
    def decode_worker_id(self) -> str:
        return self._leader.peer.id

    def describe(self, submitted_at: float) -> None:
        """Fill in the trace's route and stages. Call it at the first token."""
        now, trace = time.monotonic(), self._trace
        trace.prefill_worker_id = self._prompt_job.peer.id
        trace.decode_worker_id = self._leader.peer.id
        trace.encode_worker_ids = list(self.relay.encoders)
        admitted = self._sent_at
        if started := self._started:
            trace.cached_tokens, trace.cached_tiles = started.cached_tokens, started.cached_tiles
            trace.fetched = dict(started.fetched)
            admitted += started.queue_seconds
        encoded = max(admitted, self._sent_at + self._media_seconds)
        prefilled = max(encoded, self._prefilled_at or now)
        trace.queue_seconds = admitted - submitted_at
        trace.encode_seconds = encoded - admitted
        trace.prefill_seconds = prefilled - encoded
        trace.transfer_seconds = now - prefilled

    def stop(self, choice: Continuation, *, cancel: bool = True) -> None:
        if job := self._jobs.pop(choice, None):
            self._close(job, cancel=cancel)

    def close(self) -> None:
        for choice in list(self._jobs):
            self.stop(choice)
        self._close(self._prompt_job)
        self._end_loan()

    def _close(self, job: PeerJob, *, cancel: bool = True) -> None:
        job.peer.close(job, cancel=cancel)
        self.relay.forget(job)

    def _begin(self, task: Task, output: Sequence[int], loan: bytes) -> None:
        self._send(self._prompt_job, task, output, loan)
        # Any other task makes the choices wait, for its offer or its findings.
        if isinstance(task, Generate):
            self._start_decoding()

    def _end_loan(self) -> None:
        borrowing, self._borrowing = self._borrowing, None
        if borrowing:
            borrowing.close()

    def _start_decoding(self) -> None:
        unsent, self._unsent = self._unsent, []
        for choice in unsent:
            if job := self._jobs.get(choice):
                expects_kv = job is self._leader and job is not self._prompt_job
                self._send(job, Generate(choice.sampling, expects_kv), choice.output)

    def _send(self, job: PeerJob, task: Task, output: Sequence[int], loan: bytes = b"") -> None:
        job.peer.send(Compute(job.id, self._request_id, self._prompt, task, tuple(output), loan))

    def _on_decode_event(self, choice: Continuation, job: PeerJob, event: JobEvent) -> None:
        if type(event) is not Output:
            self._on_event(job, event)
            return
        if job.cost or job.expected:
            job.peer.settle(job)
        self.relay.note_token()
        self._on_token(choice, event.token)

    def _on_event(self, job: PeerJob, event: JobEvent) -> None:
        match event:
            case messages.Started() if job is self._prompt_job:
                self._started = event
                self._end_loan()
            case messages.Advanced():
                self.relay.note_advance()
            case messages.MediaReady() if job is self._prompt_job:
                self._media_seconds = event.seconds
            case messages.Drafted(_, source, drafted, accepted):
                self._trace.drafted_tokens += drafted
                self._trace.accepted_tokens += accepted
                if source == "prediction":
                    self._trace.accepted_prediction_tokens += accepted
                    self._trace.rejected_prediction_tokens += drafted - accepted
            case messages.NeedAssets():
                self.relay.supply(job, event.keys)
            case messages.Inspected():
                self._on_findings(event.findings)
                self._start_decoding()
            case Offer():
                self._start_decoding()
                self._leader.peer.send(Offer(self._leader.id, event.handoff, event.last))
                if event.last:
                    self._prefilled_at = time.monotonic()
                    job.peer.settle(job)
            case messages.Received(key=bytes(key)):
                self.relay.release(job, key)
            case messages.Received():
                self._close(self._prompt_job)
            case messages.Failed():
                self._on_fault(RequestError(event.reason, event.status))
