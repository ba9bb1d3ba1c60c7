"""Answers each of a client's events."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np
import torch

from dynamo_mm.api.http.endpoint import GENERATE
from dynamo_mm.api.http.wording import dumps
from dynamo_mm.api.realtime import body
from dynamo_mm.api.realtime.answer import LiveAnswer
from dynamo_mm.api.realtime.body import LiveSettings, LiveTranscription, NewItem, ResponseWishes
from dynamo_mm.api.realtime.camera import Camera, glance
from dynamo_mm.api.realtime.conversation import Conversation, LiveItem
from dynamo_mm.api.realtime.hearing import TRANSCRIBE, Hearing, Microphone
from dynamo_mm.api.realtime.line import CodedError, LiveLine, new_id
from dynamo_mm.errors import RequestError
from dynamo_mm.media.data_url import is_data_url
from dynamo_mm.media.parts import MediaOptions, MediaPart
from dynamo_mm.media.pcm import as_wav
from dynamo_mm.media.turns import LONGEST_TURN, TurnBuffer
from dynamo_mm.media.voice import RATE, Detector
from dynamo_mm.serving.body import validate
from dynamo_mm.serving.voice import SPEAK, VoiceService

_TURNS_AT_ONCE = 4  # that wait for their transcripts, before the client's events wait too
_PIECE = 10 * RATE  # of a long event's sound


class LiveSession:
    def __init__(self, line: LiveLine, settings: LiveSettings) -> None:
        self.id = new_id("sess")
        self._line, self._settings = line, settings
        self._conversation = Conversation(line)
        self._camera = Camera(line, self._conversation, lambda: self._settings)
        self._microphone = Microphone(settings.audio.input.format)
        self._detector, self._buffer = Detector(), TurnBuffer()
        self._hearing: Hearing | None = None
        self._transcribing: dict[asyncio.Task[None], int] = {}  # with the bytes that each holds
        self._answer: LiveAnswer | None = None
        self._due: LiveItem | None = None  # a turn that is to be answered
        self._settings_size = 0
        self._hears = False  # the chat model takes sound itself
        self._handlers: dict[str, tuple[type[body.LiveEvent], Callable[[Any], Awaitable[None]]]] = {
            "session.update": (body.SessionUpdate, self._update),
            "input_audio_buffer.append": (body.SoundAppend, self._append),
            "input_audio_buffer.commit": (body.LiveEvent, self._commit),
            "input_audio_buffer.clear": (body.LiveEvent, self._clear),
            "conversation.item.create": (body.ItemCreate, self._create),
            "conversation.item.delete": (body.AboutItem, self._delete),
            "conversation.item.retrieve": (body.AboutItem, self._retrieve),
            "conversation.item.truncate": (body.ItemTruncate, self._truncate),
            "response.create": (body.ResponseCreate, self._respond),
            "response.cancel": (body.ResponseCancel, self._cancel),
        }

    @property
    def size(self) -> int:
        sound = 2 * len(self._buffer) + sum(self._transcribing.values())
        return self._conversation.size + self._settings_size + sound

    @property
    def is_answering(self) -> bool:
        return self._answer is not None and not self._answer.is_done

    @property
    def is_busy(self) -> bool:
        return bool(self.is_answering or self._hearing or self._transcribing)

    async def open(self) -> None:
        """Raises `RequestError` if the server has no model for it."""
        settings = self._settings
        if settings.type == "realtime":
            settings = settings.changed({"output_modalities": ["audio"]})
            if not await self._voice(settings):
                settings = self._settings
        await self._adopt(settings, "session.created")

    def close(self) -> None:
        if self._answer:
            self._answer.stop_speaking()

    async def handle(self, event: Any) -> None:
        kind = validate(body.LiveEvent, {"type": event.get("type")}).type
        if kind not in self._handlers:
            raise RequestError(f"The event {kind[:80]!r} is not supported.", param="type")
        shape, handler = self._handlers[kind]
        await handler(validate(shape, event))

    async def _update(self, event: body.SessionUpdate) -> None:
        settings, old = self._settings.changed(event.session), self._settings
        if settings.type == old.type == "realtime" and settings.model != old.model:
            raise RequestError("A session's model cannot change.", param="session.model")
        if settings.type != old.type:
            settings.model = event.session.get("model")
        await self._adopt(settings, "session.updated")

    async def _adopt(self, settings: LiveSettings, news: str) -> None:
        sound, hears = settings.audio.input, False
        if settings.type == "transcription":
            sound.transcription = sound.transcription or LiveTranscription(model=settings.model)
        else:
            target = await self._line.site.catalog.reach(
                self._line.caller, settings.model, GENERATE, False
            )
            settings.model, hears = target.name, "audio" in target.service.facts.modalities
            await self._voice(settings, is_needed=True)
        if sound.transcription:
            await self._line.reach(sound.transcription.model, TRANSCRIBE)
        self._settings, self._hears = settings, hears
        if sound.format != self._microphone.form:
            self._microphone = Microphone(sound.format)
        told = settings.told() | {"id": self.id, "object": "realtime.session"}
        self._settings_size = len(dumps(told))
        self._line.send(news, session=told)

    async def _voice(self, settings: LiveSettings, *, is_needed: bool = False) -> str | None:
        """The name of the model that speaks. `voice` may be that, or one of its speakers."""
        if settings.output_modalities != ["audio"]:
            return None
        wanted, catalog = settings.audio.output.voice, self._line.site.catalog
        served = {n: t for n, t in catalog.targets(self._line.caller) if t.service.task in SPEAK}
        name = wanted if wanted in served else next(iter(served), None)
        if name is None and is_needed:
            raise RequestError('This server has no voice, so output_modalities must be ["text"].')
        if name and isinstance(service := served[name].service, VoiceService):
            service.speaker(wanted)
        return name

    async def _append(self, event: body.SoundAppend) -> None:
        samples = await asyncio.to_thread(self._microphone.decode, event.audio)
        detection = self._settings.audio.input.turn_detection
        if not detection and len(self._buffer) + len(samples) > LONGEST_TURN:
            message = f"A turn may last {LONGEST_TURN // RATE} s. Commit or clear the buffer."
            raise CodedError(message, "input_audio_buffer_full")
        rules = detection.rules if detection else None
        for at in range(0, len(samples), _PIECE):
            piece = samples[at : at + _PIECE]
            chances = await asyncio.to_thread(self._detector.hear, piece)
            for is_start, place in self._buffer.add(piece, chances, rules):
                assert detection
                when = {f"audio_{'start' if is_start else 'end'}_ms": place * 1000 // RATE}
                kind = f"input_audio_buffer.speech_{'started' if is_start else 'stopped'}"
                self._line.send(kind, item_id=self._turn().item_id, **when)
                if not is_start:
                    try:
                        await self._end_turn(self._buffer.take(place), detection.create_response)
                    except RequestError as error:  # the rest of the sound must still be judged
                        self._line.complain(error)
                    continue
                self._due = None
                if self._answer and detection.interrupt_response:
                    self._answer.cancel("turn_detected")
        if self._buffer.in_turn or not detection:
            self._turn().follow(self._buffer)

    def _turn(self) -> Hearing:
        self._hearing = self._hearing or Hearing(
            self._line, self._settings.audio.input.transcription
        )
        return self._hearing

    async def _commit(self, event: body.LiveEvent) -> None:
        if len(self._buffer) < RATE // 10 - RATE // 500:  # the resampler holds a little back
            message = "The buffer has less than 100 ms of audio."
            raise CodedError(message, "input_audio_buffer_commit_empty")
        await self._end_turn(self._buffer.take(), False)

    async def _clear(self, event: body.LiveEvent) -> None:
        self._turn().stop()
        self._hearing = None
        self._buffer.take()
        self._line.send("input_audio_buffer.cleared")

    async def _end_turn(self, samples: np.ndarray, is_answered: bool) -> None:
        hearing, self._hearing = self._turn(), None
        hearing.stop()
        content = [{"type": "input_audio", "transcript": None}]
        item = LiveItem(
            {"id": hearing.item_id, "type": "message", "role": "user", "content": content}
        )
        self._conversation.make_room(self._settings, 3 * len(samples) * self._hears)
        before = self._conversation.items[-1].id if self._conversation.items else None
        self._line.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=before)
        self._conversation.add(item)
        await self._hear(item, 0, samples, hearing)
        if is_answered and self._settings.type == "realtime":
            self._due = item
            self._line.begin(self._answer_turn())

    async def _hear(self, item: LiveItem, index: int, samples: np.ndarray, how: Hearing) -> None:
        if self._hears:
            sound = base64.b64encode(as_wav(samples, RATE)).decode()
            item.media[index] = MediaPart("input_audio", sound)
        if self._settings.audio.input.transcription or not self._hears:
            while len(self._transcribing) >= _TURNS_AT_ONCE:
                await asyncio.wait(self._transcribing, return_when=asyncio.FIRST_COMPLETED)
            task = self._line.begin(how.finish(samples, item.fields["content"][index]))
            self._transcribing[task] = samples.nbytes
            task.add_done_callback(self._transcribing.pop)
            item.hearings += [] if self._hears else [task]

    async def _answer_turn(self) -> None:
        """Once it has words, and unless the speaker has gone on. A cough gets no answer."""
        if (turn := self._due) and turn.hearings:
            await asyncio.wait(turn.hearings)
        voice = await self._voice(self._settings, is_needed=True)
        if turn and turn is self._due and not self.is_answering:
            self._due = None
            if turn.parts:
                self._start(self._settings, ResponseWishes(), self._conversation.items, voice)

    async def _create(self, event: body.ItemCreate) -> None:
        item, look, sounds = await self._read(event.item)
        self._conversation.place_for(item, event.previous_item_id)
        heard = sum(3 * len(each) for each in sounds.values()) * self._hears
        self._conversation.make_room(self._settings, item.size + heard)
        self._conversation.add(item, event.previous_item_id)
        await self._hear_all(item, sounds)
        [first, *others] = item.parts or [""]
        if isinstance(first, MediaPart) and first.detail == "low" and not others:
            self._camera.see(item, look)
        elif item.media:
            self._camera.catch_up()

    async def _hear_all(self, item: LiveItem, sounds: dict[int, np.ndarray]) -> None:
        for index, samples in sounds.items():
            hearing = Hearing(self._line, self._settings.audio.input.transcription, item.id, index)
            await self._hear(item, index, samples, hearing)

    async def _read(
        self, given: NewItem
    ) -> tuple[LiveItem, torch.Tensor | None, dict[int, np.ndarray]]:
        """With a glance at its picture, and its sounds. Bad media is refused before it is added."""
        unsaid = {"content": {"__all__": {"audio", "image_url"}}}
        item, look, sounds = (
            LiveItem(given.model_dump(exclude=unsaid, exclude_unset=True)),
            None,
            {},
        )
        for index, part in enumerate(given.content if isinstance(given, body.LiveMessage) else ()):
            param = f"item.content[{index}]"
            if part.type == "input_audio" and part.audio:
                decode = Microphone(self._microphone.form).decode
                sounds[index] = await asyncio.to_thread(decode, part.audio, last=True)
            elif part.type == "input_image":
                if not is_data_url(part.image_url):
                    raise RequestError("image_url must be a data URL.", param=param)
                detail = "low" if part.detail == "low" else "auto"
                item.media[index] = picture = MediaPart(
                    "image_url", part.image_url, None, detail, param
                )
                service = await self._line.reach(self._settings.model, GENERATE)
                options = MediaOptions(salt=self._line.caller.salt())
                with self._line.claiming(), service.activity.running():
                    [items] = await service.media.prepare([picture], options, service.max_tokens)
                look = await asyncio.to_thread(glance, items[0])
        return item, look, sounds

    async def _delete(self, event: body.AboutItem) -> None:
        self._conversation.remove(self._conversation.find(event.item_id))

    async def _retrieve(self, event: body.AboutItem) -> None:
        item = self._conversation.find(event.item_id)
        fields = item.fields | ({"content": list(item.fields["content"])} if item.media else {})
        for index, part in item.media.items():
            if part.kind == "image_url":
                fields["content"][index] = fields["content"][index] | {"image_url": part.source}
        self._line.send("conversation.item.retrieved", item=fields)

    async def _truncate(self, event: body.ItemTruncate) -> None:
        """The model then knows only the clauses that the listener began to hear."""
        item = self._conversation.find(event.item_id)
        if not item.spoken or event.audio_end_ms > item.spoken[-1][0] + 1:
            raise RequestError("The item has less speech than that.", param="audio_end_ms")
        if item.fields["status"] == "in_progress" and self._answer:
            self._answer.cancel("client_cancelled")
        ends = (at for end, at in [(0.0, 0), *item.spoken] if end + 1 >= event.audio_end_ms)
        part = item.fields["content"][0]
        part["transcript"] = part["transcript"][: next(ends)]
        told = event.model_dump(include={"item_id", "content_index", "audio_end_ms"})
        self._line.send("conversation.item.truncated", **told)

    async def _respond(self, event: body.ResponseCreate) -> None:
        if self._settings.type == "transcription":
            raise RequestError("A transcription session makes no responses.", param="type")
        wishes, items = event.response, list[LiveItem]()
        settings = self._settings.changed(
            (wishes.model_extra or {}) | {"model": self._settings.model}
        )
        for given in wishes.input or ():
            if isinstance(given, body.LiveReference):
                items.append(self._conversation.find(given.id, "response.input"))
            else:
                item, _, sounds = await self._read(given)
                await self._hear_all(item, sounds)
                items.append(item)
        voice = await self._voice(settings, is_needed=True)
        if self._answer and not self._answer.is_done:
            message = f"The response {self._answer.id} is still running."
            raise CodedError(message, "conversation_already_has_active_response")
        if wishes.input is None:
            self._due, items = None, self._conversation.items
        self._start(settings, wishes, items, voice)

    def _start(
        self,
        settings: LiveSettings,
        wishes: ResponseWishes,
        items: Sequence[LiveItem],
        voice: str | None,
    ) -> None:
        def on_end() -> None:
            if self._due:
                self._line.begin(self._answer_turn())

        self._camera.hand_over()
        asked = self._line, self._conversation, settings, wishes, list(items)
        self._answer = LiveAnswer(*asked, voice, on_end)

    async def _cancel(self, event: body.ResponseCancel) -> None:
        answer = self._answer
        if not answer or answer.is_done or event.response_id not in (None, answer.id):
            raise CodedError("No such response is running.", "response_cancel_not_active")
        answer.cancel("client_cancelled")
