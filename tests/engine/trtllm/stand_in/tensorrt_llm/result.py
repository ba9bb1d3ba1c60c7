import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple


class Logprob(NamedTuple):
    logprob: float
    rank: int


@dataclass
class CompletionOutput:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    disaggregated_params: object = None


class RequestOutput:
    """One object, which each response updates when it is awaited."""

    def __init__(self, streaming, wants_logprobs):
        self.outputs = [CompletionOutput()]
        self.finished = False
        self.cached_tokens = 0
        self.transferring = self.aborted_in_transfer = self._aborted = False
        self._streaming = streaming
        self._wants_logprobs = wants_logprobs
        self._loop = asyncio.get_running_loop()
        self._responses = asyncio.Queue()

    def abort(self):
        self._aborted = True
        self.aborted_in_transfer |= self.transferring

    def aborted(self):
        return self._aborted

    def respond(self, response):
        self._loop.call_soon_threadsafe(self._responses.put_nowait, response)

    async def aresult(self):
        while not self.finished:
            await self._step()
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        await (self._step() if self._streaming else self.aresult())
        return self

    async def _step(self):
        response = await self._responses.get()
        if isinstance(response, Exception):
            raise response
        output = self.outputs[0]
        token_ids, logprobs, output.finish_reason, output.disaggregated_params = response
        output.token_ids += token_ids
        output.logprobs += logprobs
        assert not self._wants_logprobs or len(output.logprobs) == len(output.token_ids)
        self.finished = output.finish_reason is not None
