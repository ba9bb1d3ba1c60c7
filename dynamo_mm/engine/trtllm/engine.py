"""TensorRT-LLM steps by itself. Jobs follow it on an event loop, and `step` collects events."""

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from tensorrt_llm import LLM

from dynamo_mm.engine.trtllm.adapters import AdapterFolders
from dynamo_mm.engine.trtllm.arguments import complete_arguments, family_of
from dynamo_mm.engine.trtllm.faults import LibraryError
from dynamo_mm.engine.trtllm.inputs import InputBuilder, PreparedInputs
from dynamo_mm.engine.trtllm.job import JobContext, LibraryJob
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol import messages
from dynamo_mm.protocol.codec import PROTOCOL_VERSION
from dynamo_mm.protocol.messages import Command, Failed, JobEvent, Report
from dynamo_mm.protocol.request import Export, Generate
from dynamo_mm.protocol.status import EngineInfo, WorkerStats

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 10.0


class TrtllmEngine:
    def __init__(self, model: Model, given: Mapping[str, Any], role: str) -> None:
        """`given` are arguments of `LLM`."""
        if model.pooling:
            raise StartupError(
                f"--engine trtllm only generates; this model is to {model.pooling.task}"
            )
        family = family_of(model)
        try:
            arguments, notes = complete_arguments(model, family, given, role)
            llm = self._llm = LLM(model=str(model.directory), **arguments)
        except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
            cause = " ".join(str(error).split())
            raise StartupError(f"TensorRT-LLM refused its settings: {cause}") from error
        llm.input_processor = PreparedInputs(llm.tokenizer)

        cache = llm.args.kv_cache_config
        fingerprint = {
            "protocol version": PROTOCOL_VERSION,
            "model": model.identity,
            "tokens_per_block": cache.tokens_per_block,
            "kv_cache_config.dtype": cache.dtype,
        }
        self.info = EngineInfo(
            fingerprint=tuple((name, str(value)) for name, value in fingerprint.items()),
            max_seq_len=arguments.get("max_seq_len") or model.shape.max_positions,
            block_size=cache.tokens_per_block,
            shares_blocks=False,  # it does, but under hashes that a router cannot know
            has_tower=family.pixels is not None,
            modalities=model.modalities if family.pixels else (),
            transport="" if role == "aggregated" else "trtllm",
            description="TensorRT-LLM",
            on_gpu=True,
            notes=notes,
        )
        self._events: deque[JobEvent] = deque()
        self._changed = threading.Event()
        self._fault: LibraryError | None = None
        self._closing = self._was_busy = False
        self._busy_seconds = self._counted_at = 0.0
        self._jobs: dict[str, tuple[LibraryJob, asyncio.Task[None]]] = {}
        adapters = AdapterFolders(arguments.get("lora_config"))
        self._context = JobContext(
            llm, arguments, InputBuilder(model, family), adapters, Counter(), self._emit
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="trtllm", daemon=True)
        self._thread.start()

    def submit(self, command: Command) -> None:
        self._loop.call_soon_threadsafe(self._obey, command)

    def wait(self, timeout: float) -> bool:
        return self._changed.wait(timeout)

    def step(self) -> Report:
        self._changed.clear()
        if self._fault:
            raise self._fault
        return Report(tuple(self._events.popleft() for _ in range(len(self._events))))

    def stats(self) -> WorkerStats:
        running = [job.running for job, _ in list(self._jobs.values())]
        counters: dict[str, Any] = dict(self._context.counters)
        # The library's steps cannot be seen, so it counts as busy while any job runs.
        now = time.monotonic()
        self._busy_seconds += (now - self._counted_at) * self._was_busy
        self._counted_at, self._was_busy = now, any(running)
        counters["busy_seconds"] = self._busy_seconds
        return WorkerStats(running=sum(running), waiting=running.count(False), **counters)

    def advanced(self) -> tuple[str, ...]:
        """The library does not tell a prompt that runs from one that waits."""
        return ()

    def cached_keys(self) -> tuple[bytes, ...]:
        return ()

    def disk_keys(self) -> tuple[bytes, ...]:
        return ()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._cancel_jobs(), self._loop).result(_CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._llm.shutdown()
        self._context.adapters.close()

    def _obey(self, command: Command) -> None:
        if self._closing:
            return
        if isinstance(command, messages.Compute):
            if not isinstance(command.task, Generate | Export):
                self._emit(Failed(command.job, "TensorRT-LLM cannot honour prompt_logprobs.", 400))
                return
            job = LibraryJob(command, command.task, self._context)
            task = self._loop.create_task(job.run())
            self._jobs[command.job] = job, task
            task.add_done_callback(lambda done: self._end(command.job, done))
            self._changed.set()
        elif command.job in self._jobs:
            job, task = self._jobs[command.job]
            match command:
                case messages.Supply():
                    job.assets.put_nowait(command.asset)
                case messages.Offer():
                    job.offers.put_nowait(command)
                case messages.Cancel() if job.may_cancel():
                    task.cancel()

    def _end(self, job: str, task: asyncio.Task[None]) -> None:
        del self._jobs[job]
        error = None if task.cancelled() else task.exception()
        if isinstance(error, LibraryError):
            self._fault = error
        elif isinstance(error, RequestError):
            self._emit(Failed(job, str(error), error.status))
        elif error:
            logger.error("A job failed", exc_info=error)
            self._emit(Failed(job, "A worker could not take this request.", 500))
        self._changed.set()

    def _emit(self, event: JobEvent) -> None:
        self._events.append(event)
        self._changed.set()

    async def _cancel_jobs(self) -> None:
        self._closing = True
        tasks = [task for _, task in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
