"""Takes scheduled chunks through the model, and turns the results into tokens and offers."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from collections.abc import Sequence as Many

import torch

from dynamo_mm.engine.drafts.drafter import Drafter
from dynamo_mm.engine.kv_exchange import KvExchange
from dynamo_mm.engine.pacer import Pacer
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.runner import LaunchedStep, ModelRunner
from dynamo_mm.engine.sampler import needs_history
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.messages import Inspected, Output
from dynamo_mm.protocol.request import Token

logger = logging.getLogger(__name__)

End = Callable[[str, RequestError | None], None]


class StepExecutor:
    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        kv: KvExchange,
        pacer: Pacer,
        drafter: Drafter,
        reporter: Reporter,
        end: End,
        *,
        overlap: bool,
    ) -> None:
        """With `overlap`, a step is committed only once the next one has been launched."""
        self._runner = runner
        self._scheduler = scheduler
        self._kv = kv
        self._pacer = pacer
        self._drafter = drafter
        self._reporter = reporter
        self._end = end
        self._overlap = overlap
        self._last_commit = 0.0
        self.in_flight: LaunchedStep | None = None

    def run(self, chunks: list[Chunk], draft_seconds: float) -> None:
        may_overlap = self._overlap and not any(needs_history(c.sequence) for c in chunks)
        chunks, overlaps = self._drafter.propose(chunks, draft_seconds, may_overlap=may_overlap)
        self._launch(chunks)
        if not overlaps:
            self._commit()

    def _launch(self, chunks: Many[Chunk]) -> None:
        try:
            launch = self._runner.launch(chunks, self.in_flight) if chunks else None
        except Exception as error:
            self._isolate(chunks, error)
            return
        self._scheduler.advance(chunks)
        self._commit()
        self.in_flight = launch

    def sample_received(self) -> bool:
        """Give a first token to each sequence whose KV has arrived. Returns whether any had."""
        received, self._kv.unsampled = self._kv.unsampled, []
        for sequence, logits in received:
            if sequence.ended:
                continue
            sequence.is_pinned = False
            chunk = Chunk(sequence, sequence.known, sequence.known, True)
            try:
                (token,) = self._runner.sample_from([chunk], torch.tensor(logits[None]))
            except Exception as error:
                self._isolate([chunk], error)
            else:
                self._scheduler.advance([chunk])
                self._emit(sequence, token)
        return bool(received)

    def _isolate(self, chunks: Many[Chunk], error: Exception) -> None:
        """Fail only the sequence that is at fault."""
        if torch.cuda.is_initialized():
            # This raises if the fault has broken the device, and the worker is then replaced.
            torch.cuda.synchronize()
        self._commit()
        if len(chunks) > 1 or chunks[0].draft:
            for chunk in chunks:
                if not chunk.sequence.ended:
                    self._launch([self._scheduler.prepare_again(chunk)])
                    self._commit()
        elif isinstance(error, RequestError):
            self._end(chunks[0].sequence.job, error)
        else:
            logger.error("A step failed", exc_info=error)
            self._end(chunks[0].sequence.job, RequestError("The model failed on this input.", 500))

    def _commit(self) -> None:
        launch, self.in_flight = self.in_flight, None
        if launch is None:
            return
        tokens = iter(launch.result())
        now = time.perf_counter()
        seconds = now - max(launch.started, self._last_commit)
        self._last_commit = now
        self._reporter.counters["steps"] += 1
        for sequence, _, end, samples, draft in launch.chunks:
            token = next(tokens) if samples else None
            if sequence.ended:
                continue
            if token is not None or not samples:
                self._scheduler.publish(sequence, end - len(draft))
            if sequence.inspector and sequence.job in launch.findings:
                self._reporter.events.append(Inspected(sequence.job, launch.findings[sequence.job]))
                sequence.inspector = None
            if samples:
                self._emit(sequence, token)
            elif sequence.exports and not sequence.inspector:
                logits = launch.exported.get(sequence.job)
                self._kv.export(sequence, end, None if logits is None else logits.numpy())
            elif not (sequence.sampling or sequence.inspector):
                self._end(sequence.job, None)
        self._verify(launch)
        on_drafts = self._drafter.learn(launch.chunks, launch.states, seconds)
        self._pacer.observe(launch.chunks, seconds - on_drafts)

    def _verify(self, launch: LaunchedStep) -> None:
        """While a draft has been right, draw its next row just as a step of its own would."""
        going = [chunk for chunk in launch.chunks if chunk.draft]
        for row in itertools.count(1):
            right = []
            for chunk in going:
                if row > len(chunk.draft) or chunk.sequence.ended:
                    continue
                if chunk.sequence.output[-1] == chunk.draft[row - 1]:
                    right.append(chunk)
                else:
                    self._scheduler.reject(chunk)
            if not (going := right):
                return
            steps = [Chunk(c.sequence, c.start + row, c.start + row + 1, True) for c in going]
            for step, token in zip(steps, self._draw(steps, launch, row), strict=True):
                if not (sequence := step.sequence).ended:
                    self._scheduler.advance([step])
                    if token is not None:
                        self._scheduler.publish(sequence, step.end)
                    self._emit(sequence, token)

    def _draw(self, steps: list[Chunk], launch: LaunchedStep, row: int) -> list[Token | None]:
        try:
            logits = torch.stack([launch.logits[step.sequence.job][row] for step in steps])
            return self._runner.sample_from(steps, logits)
        except Exception as error:
            if len(steps) > 1:
                return [token for step in steps for token in self._draw([step], launch, row)]
            self._isolate(steps, error)
            return [None]

    def _emit(self, sequence: Sequence, token: Token | None) -> None:
        if token is None:
            reason = "The model gave no finite score for any token."
            self._end(sequence.job, RequestError(reason, 500))
            return
        sampling = sequence.sampling
        assert sampling is not None
        sequence.unread -= 1
        sequence.output.append(token.token_id)
        if token.token_id in sampling.stop_token_ids or sequence.is_cornered:
            token = dataclasses.replace(token, finish_reason="stop")
        elif len(sequence.output) >= sampling.max_tokens:
            token = dataclasses.replace(token, finish_reason="length")
        self._reporter.counters["generated_tokens"] += 1
        self._reporter.events.append(Output(sequence.job, token))
        if token.finish_reason:
            self._end(sequence.job, None)
        elif sequence.grammar is not None:
            try:
                sequence.grammar.accept([token.token_id])
            except RequestError as error:
                self._end(sequence.job, error)
