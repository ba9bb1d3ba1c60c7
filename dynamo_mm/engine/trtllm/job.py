"""One job, as a coroutine."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorrt_llm import llmapi

from dynamo_mm.engine.trtllm import sampling as sampling_rules
from dynamo_mm.engine.trtllm.adapters import AdapterFolders
from dynamo_mm.engine.trtllm.faults import LibraryError, explain, refusal
from dynamo_mm.engine.trtllm.handoff import Handoff
from dynamo_mm.engine.trtllm.inputs import InputBuilder
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol import messages
from dynamo_mm.protocol.messages import Compute, JobEvent, Offer, Output
from dynamo_mm.protocol.request import AdapterData, Asset, Export, Generate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobContext:
    """What all jobs of an engine share."""

    llm: Any
    arguments: Mapping[str, Any]  # of `LLM`
    inputs: InputBuilder
    adapters: AdapterFolders
    counters: Counter[str]
    emit: Callable[[JobEvent], None]


class LibraryJob:
    def __init__(self, command: Compute, task: Generate | Export, context: JobContext) -> None:
        self.running = False  # inside TensorRT-LLM
        self.offers: asyncio.Queue[Offer] = asyncio.Queue()
        self.assets: asyncio.Queue[Asset] = asyncio.Queue()
        self._command, self._task, self._sampling = command, task, task.sampling
        self._context = context
        self._reader = sampling_rules.TokenReader(command, task.sampling)
        self._receiving = self._cancelled = False

    def may_cancel(self) -> bool:
        """An abort during a KV transfer can hang both engines, so that one is put off."""
        self._cancelled = True
        return not self._receiving

    async def run(self) -> None:
        """Raises `RequestError` or `LibraryError`."""
        command = self._command
        sampling_rules.check(command, self._sampling, self._context.arguments)
        adapters = self._context.adapters
        if (key := command.prompt.adapter) and key not in adapters.requests:
            adapter: AdapterData = (await self._fetch([key]))[key]
            await asyncio.to_thread(adapters.write, key, adapter.layers)
        if isinstance(self._task, Export):
            self._context.emit(Offer(command.job, (await self._prefill()).encode()))
            return
        handoff = Handoff()
        if self._task.expects_kv:
            handoff = Handoff.decode((await self.offers.get()).handoff)
        if handoff.fields:
            await self._receive_and_generate(handoff)
            return
        if self._task.expects_kv:
            self._context.emit(messages.Received(command.job))
        if handoff.last_token is not None:
            self._context.emit(Output(command.job, self._reader.token(handoff.last_token)))
        else:
            await self._generate(await self._inputs_with_media(), None)

    async def _prefill(self) -> Handoff:
        buffer = self._context.arguments["cache_transceiver_config"]["max_tokens_in_buffer"]
        # A hand-off has no room for the first token's logprobs, and an overfull buffer can hang.
        if self._sampling.logprobs is not None or self._prompt_tokens >= buffer:
            return Handoff()
        role = llmapi.DisaggregatedParams(request_type="context_only")
        async with self._submitted(await self._inputs_with_media(), role, False) as result:
            await result.aresult()
            self._report_start(result)
            output = result.outputs[0]
            if output.finish_reason == "stop":
                return Handoff(last_token=output.token_ids[-1])
            if output.finish_reason not in ("length", "not_finished"):
                raise _gave_up(output)
            return Handoff.of(output.disaggregated_params)

    async def _receive_and_generate(self, handoff: Handoff) -> None:
        inputs = self._context.inputs.without_media(self._command)
        self._receiving = True
        await self._generate(inputs, handoff.for_generation())

    async def _generate(self, inputs: dict[str, Any], role: Any) -> None:
        job, context = self._command.job, self._context
        async with self._submitted(inputs, role, True) as result:
            steps = aiter(result)
            # Our own deadline for the transfer, in case its timeout does not cover this side.
            async with asyncio.timeout(self._transfer_seconds if self._receiving else None):
                await anext(steps)
            if self._receiving:
                self._receiving = False
                context.counters["prompt_tokens_received"] += self._prompt_tokens
                context.emit(messages.Received(job))
            else:
                self._report_start(result)
            while not self._cancelled:
                for token in self._reader.read(result.outputs[0]):
                    context.counters["generated_tokens"] += 1
                    context.emit(Output(job, token))
                    if token.finish_reason:
                        return
                if await anext(steps, None) is None:
                    raise _gave_up(result.outputs[0])

    async def _inputs_with_media(self) -> dict[str, Any]:
        command, build = self._command, self._context.inputs.with_media
        keys = {tile.key: None for item in command.prompt.items for tile in item.tiles}
        if not keys:
            return build(command, {})
        return await asyncio.to_thread(build, command, await self._fetch(keys))

    async def _fetch(self, keys: Collection[bytes]) -> dict[bytes, Any]:
        self._context.emit(messages.NeedAssets(self._command.job, tuple(keys)))
        return {asset.key: asset for asset in [await self.assets.get() for _ in keys]}

    @contextlib.asynccontextmanager
    async def _submitted(
        self, inputs: dict[str, Any], role: Any, stream: bool
    ) -> AsyncIterator[Any]:
        """A result can be awaited only if it was made on the thread of a running loop."""
        async with self._faults_translated():
            try:
                result = self._context.llm.generate_async(
                    **inputs,
                    sampling_params=sampling_rules.sampling_params(self._command, self._sampling),
                    lora_request=self._context.adapters.requests.get(self._command.prompt.adapter),
                    streaming=stream,
                    disaggregated_params=role,
                )
            except (ValueError, llmapi.RequestError) as error:
                raise refusal(error) from None
            except RuntimeError as error:
                raise LibraryError from error
            self.running = True
            try:
                yield result
            finally:
                if not result.finished:
                    result.abort()

    @contextlib.asynccontextmanager
    async def _faults_translated(self) -> AsyncIterator[None]:
        try:
            yield
        except (RequestError, LibraryError):
            raise
        except Exception as error:
            if self._receiving and isinstance(error, llmapi.RequestError | TimeoutError):
                self._context.counters["failed_reads"] += 1
                raise RequestError("The KV cache could not be transferred.", 503) from error
            if not isinstance(error, llmapi.RequestError):
                logger.exception("TensorRT-LLM failed")
            raise await explain(error, self._context.llm) from error

    def _report_start(self, result: Any) -> None:
        cached, counters = result.cached_tokens, self._context.counters
        counters["prompt_tokens_cached"] += cached
        counters["prompt_tokens_computed"] += self._prompt_tokens - cached
        self._context.emit(messages.Started(self._command.job, 0.0, cached, 0))

    @property
    def _prompt_tokens(self) -> int:
        return self._command.prompt.length + len(self._command.output)

    @property
    def _transfer_seconds(self) -> float:
        return (
            2 * self._context.arguments["cache_transceiver_config"]["kv_transfer_timeout_ms"] / 1000
        )


def _gave_up(output: Any) -> RequestError:
    return RequestError(f"TensorRT-LLM ended the request as {output.finish_reason!r}.", 503)
