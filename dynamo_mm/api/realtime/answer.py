"""One response of a session, as text, calls or speech."""

import asyncio
import base64
import re
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any

from dynamo_mm.api.http.endpoint import GENERATE
from dynamo_mm.api.http.faults import as_request_error
from dynamo_mm.api.realtime.body import LiveSettings, ResponseWishes
from dynamo_mm.api.realtime.conversation import Conversation, LiveItem
from dynamo_mm.api.realtime.line import LiveLine, new_id, worded
from dynamo_mm.media.pcm import to_g711
from dynamo_mm.serving.ask import VoiceAsk
from dynamo_mm.serving.output.choice import Delta
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.voice import SPEAK, Clauses

_MARKDOWN = re.compile(r"[*#`_|]+")  # which a voice would read out
_SOUND_BYTES = 48_000  # in one event


class LiveAnswer:
    """Its items join the conversation as they grow, so a cancelled one keeps what was said."""

    def __init__(
        self,
        line: LiveLine,
        conversation: Conversation,
        settings: LiveSettings,
        wishes: ResponseWishes,
        items: Sequence[LiveItem],
        voice: str | None,
        on_end: Callable[[], None],
    ) -> None:
        self.id = new_id("resp")
        self.is_done = False
        self._line, self._conversation, self._settings = line, conversation, settings
        self._is_kept, self._metadata = wishes.conversation == "auto", wishes.metadata
        self._voice, self._on_end, self._is_aside = voice, on_end, wishes.input is not None
        self._output: list[LiveItem] = []
        self._open: LiveItem | None = None
        self._run: Run | None = None
        self._clauses = Clauses()
        self._unspoken: asyncio.Queue[str | None] = asyncio.Queue()
        self._speaking: asyncio.Task[None] | None = None
        line.send("response.created", response=self._told("in_progress"))
        self._task = line.begin(self._answer(items))

    def cancel(self, reason: str) -> None:
        if not self.is_done:
            self._task.cancel()
            self._end("cancelled", reason=reason)

    async def _answer(self, items: Sequence[LiveItem]) -> None:
        try:
            if hearings := [task for item in items for task in item.hearings]:
                await asyncio.wait(hearings)
            async with self._line.running(self._settings.model, GENERATE) as (service, run):
                self._run = run
                batches = await self._conversation.start(
                    service, run, self._settings, items, is_aside=self._is_aside
                )
                async with aclosing(batches):
                    async for batch in batches:
                        for delta in batch:
                            await self._add(delta)
                        await self._line.room()
            await self._finish_speaking()
        except Exception as error:
            self._end("failed", error=worded(as_request_error(error)))
            return
        if run.choices[0].finish_reason == "length":
            self._end("incomplete", reason="max_output_tokens")
        else:
            self._end("completed")

    async def _add(self, delta: Delta) -> None:
        if self._speaking and self._speaking.done():
            self._speaking.result()
        in_message = self._open and self._open.role
        if text := delta.content if in_message else delta.content.lstrip():
            if not in_message:
                await self._begin({"type": "message", "role": "assistant", "content": []})
            if not self._voice:
                self._grow("text", text)
            for clause in self._clauses.feed(text) if self._voice else ():
                self._unspoken.put_nowait(clause)
        for call in delta.calls:
            if call.id:
                about = {"call_id": call.id, "name": call.name, "arguments": ""}
                await self._begin({"type": "function_call", **about})
            if call.arguments and self._open:
                fields = self._open.fields
                fields["arguments"] += call.arguments
                piece = {"call_id": fields["call_id"], "delta": call.arguments}
                self._tell("function_call_arguments.delta", **piece)

    async def _begin(self, fields: dict[str, Any]) -> None:
        await self._finish_speaking()
        self._close("completed")
        self._output.append(item := LiveItem(fields | {"status": "in_progress"}))
        self._open = item
        self._tell("output_item.added", item=item.fields)
        if self._is_kept:
            self._conversation.add(item)
        if item.role:
            kind, key = ("audio", "transcript") if self._voice else ("text", "text")
            item.fields["content"] = [{"type": f"output_{kind}", key: ""}]
            self._tell("content_part.added", part={"type": kind, key: ""})
            if self._voice:
                self._speaking = asyncio.create_task(self._speak(item))

    def _grow(self, key: str, text: str) -> None:
        assert self._open
        self._open.fields["content"][0][key] += text
        self._tell(f"output_{'audio_' * bool(self._voice)}{key}.delta", delta=text)

    async def _speak(self, item: LiveItem) -> None:
        """Beside the model, which goes on writing."""
        out, milliseconds = self._settings.audio.output, 0.0
        async with self._line.running(self._voice, SPEAK, is_counted=False) as (service, run):
            while (clause := await self._unspoken.get()) is not None:
                ask = VoiceAsk([_MARKDOWN.sub(" ", clause)], out.voice, out.speed, out.format.hertz)
                [[samples]] = [batch async for batch in await service.start(run, ask)]
                await self._line.room()
                self._grow("transcript", clause)
                milliseconds += 1000 * len(samples) / out.format.hertz
                item.spoken.append((milliseconds, len(item.fields["content"][0]["transcript"])))
                data = to_g711(samples, out.format.law) if out.format.law else samples.tobytes()
                for at in range(0, len(data), _SOUND_BYTES):
                    sound = base64.b64encode(data[at : at + _SOUND_BYTES]).decode()
                    self._tell("output_audio.delta", delta=sound)

    async def _finish_speaking(self) -> None:
        if self._speaking:
            for clause in (*self._clauses.feed("", final=True), None):
                self._unspoken.put_nowait(clause)
            await self._speaking
            self._speaking = None

    def _close(self, status: str) -> None:
        if not (item := self._open):
            return
        fields = item.fields
        if not item.role:
            call = {name: fields[name] for name in ("call_id", "name", "arguments")}
            self._tell("function_call_arguments.done", **call)
        else:
            part = fields["content"][0]
            if self._voice:
                self._tell("output_audio.done")
                self._tell("output_audio_transcript.done", transcript=part["transcript"])
            else:
                self._tell("output_text.done", text=part["text"])
            self._tell("content_part.done", part=part | {"type": part["type"].partition("_")[2]})
        fields["status"] = status
        self._tell("output_item.done", item=fields)
        self._conversation.announce(item, "done")
        self._open = None

    def _end(self, status: str, **details: Any) -> None:
        self.is_done = True
        self.stop_speaking()
        self._close("completed" if status == "completed" else "incomplete")
        run = self._run
        read, written = (run.prompt_tokens, run.output_tokens) if run else (0, 0)
        usage = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_token_details": {"cached_tokens": run.total("cached_tokens") if run else 0},
        }
        more = {"status_details": {"type": status, **details} if details else None, "usage": usage}
        self._line.send("response.done", response=self._told(status) | more)
        self._on_end()

    def stop_speaking(self) -> None:
        if self._speaking and not self._speaking.cancel() and not self._speaking.cancelled():
            self._speaking.exception()  # the response has told it, or has ended for another cause

    def _told(self, status: str) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "conversation_id": self._conversation.id if self._is_kept else None,
            "output": [item.fields for item in self._output],
            "output_modalities": self._settings.output_modalities,
            "max_output_tokens": self._settings.max_output_tokens,
            "metadata": self._metadata,
        }

    def _tell(self, news: str, **fields: Any) -> None:
        assert self._open
        if "item" not in fields:
            fields |= {"item_id": self._open.id} | ({"content_index": 0} if self._open.role else {})
        place = {"response_id": self.id, "output_index": len(self._output) - 1}
        self._line.send(f"response.{news}", **place, **fields)
