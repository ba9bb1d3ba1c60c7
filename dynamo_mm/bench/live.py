"""Plans of live sessions: talking, a camera, and an hour of both."""

import asyncio
import base64
import json
import wave
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import aiohttp
import numpy as np

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.plan import LoadPlan, User, ask
from dynamo_mm.errors import RequestError, StartupError

FRAMES = 30
_QUESTION = "What do you see?"
_STOPPED = "input_audio_buffer.speech_stopped"
_HEARD = "conversation.item.input_audio_transcription.completed"
_TICK_SECONDS = 0.1
_TURNS = 5
_FRAMES_A_MINUTE = 4


class _Session:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self.times: defaultdict[str, float] = defaultdict(float)  # of the first of each kind
        self._news = asyncio.Event()

    async def tell(self, kind: str, **fields: Any) -> None:
        await self._socket.send_json({"type": kind, **fields})

    async def show(self, part: dict[str, str]) -> None:
        item = {"type": "message", "role": "user", "content": [part]}
        await self.tell("conversation.item.create", item=item)

    async def film(self, content: RandomContent) -> None:
        url = content.image()["image_url"]["url"]
        await self.show({"type": "input_image", "image_url": url, "detail": "low"})

    async def time_of(self, kind: str) -> float:
        while not self.times[kind]:
            self._news.clear()
            await self._news.wait()
        return self.times[kind]

    async def ask(self) -> float:
        """Milliseconds to the first token."""
        self.times.clear()
        asked = perf_counter()
        await self.show({"type": "input_text", "text": _QUESTION})
        await self.tell("response.create", response={"output_modalities": ["text"]})
        await self.time_of("response.done")
        first = self.times["response.output_text.delta"] or self.times["response.done"]
        return 1000 * (first - asked)

    async def speak(self, ticks: Callable[[], bytes], pause: float) -> tuple[float, float]:
        """One turn. Milliseconds from its end to its transcript, and from there to a sound."""
        self.times.clear()
        due = perf_counter()
        while not self.times[_STOPPED]:
            await self.tell("input_audio_buffer.append", audio=base64.b64encode(ticks()).decode())
            if pause:
                await asyncio.sleep((due := due + pause) - perf_counter())
                continue
            # In step with the server, or the next turn would begin before this one's answer.
            self.times["session.updated"] = 0
            await self.tell("session.update", session={})
            await self.time_of("session.updated")
        done, heard = await self.time_of("response.done"), await self.time_of(_HEARD)
        sounded = self.times["response.output_audio.delta"] or done
        return 1000 * (heard - self.times[_STOPPED]), 1000 * (sounded - heard)

    async def listen(self) -> None:
        async for message in self._socket:
            event = json.loads(message.data)
            if fault := event.get("error") or (
                event.get("response", {}).get("status_details") or {}
            ).get("error"):
                raise RequestError(fault["message"])
            self.times[event["type"]] = self.times[event["type"]] or perf_counter()
            self._news.set()
        raise RequestError("The session was closed.")


@asynccontextmanager
async def _opened(http: aiohttp.ClientSession, api: str, **more: Any) -> AsyncIterator[_Session]:
    async with http.ws_connect(f"{api}/realtime") as socket, asyncio.TaskGroup() as tasks:
        session = _Session(socket)
        listening = tasks.create_task(session.listen())
        settings = {"type": "realtime", "temperature": 0, "max_output_tokens": 24, **more}
        await session.tell("session.update", session=settings)
        yield session
        listening.cancel()


def _microphone(recording: Path, content: RandomContent) -> tuple[Callable[[], bytes], Any]:
    """The recording over and over, in ticks, and the settings for it."""
    try:
        with wave.open(str(recording)) as sound:
            form, frames = sound.getparams(), sound.readframes(sound.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        raise StartupError(f"{recording} must be PCM: {error}") from None
    if form[:2] != (1, 2):
        raise StartupError(f"{recording} must have one channel of 16 bits")
    size = 2 * round(_TICK_SECONDS * form.framerate)
    starts = count(0, size)

    def tick() -> bytes:
        at = next(starts) % len(frames)
        piece = np.frombuffer(frames[at : at + size], np.int16)
        # The lowest bits are drawn anew, so that no server finds the sound in a cache.
        return (piece ^ content.random.integers(0, 2, len(piece), np.int16)).tobytes()

    heard = {"format": {"type": "audio/pcm", "rate": form.framerate}, "transcription": {}}
    return tick, {"input": heard}


def talk(recording: Path, content: RandomContent) -> LoadPlan:
    async def script(http: Any, api: str, weigh: Any, turns: int = _TURNS) -> dict[str, float]:
        tick, audio = _microphone(recording, content)
        async with _opened(http, api, audio=audio) as session:
            waits = [await session.speak(tick, _TICK_SECONDS) for _ in range(turns)]
        heard, sounded = np.median(waits, axis=0).tolist()
        return {"transcript_ms": heard, "first_sound_ms": sounded}

    return LoadPlan([], script=script, brief=partial(script, turns=1))


def camera(content: RandomContent) -> LoadPlan:
    async def script(http: Any, api: str, weigh: Any, frames: int = FRAMES) -> dict[str, float]:
        async with _opened(http, api) as session:
            for _ in range(frames):
                await session.film(content)
                await asyncio.sleep(1)
            if session.times["conversation.item.deleted"]:
                raise RequestError("The server dropped frames, at one a second.")
            return {"question_ms": await session.ask()}

    return LoadPlan([], script=script, brief=partial(script, frames=1))


def frames_with_question(content: RandomContent) -> LoadPlan:
    frames = [content.image() for _ in range(FRAMES)]
    low = [each | {"image_url": each["image_url"] | {"detail": "low"}} for each in frames]
    question = [{"type": "text", "text": _QUESTION}]
    return LoadPlan([User([ask(low + question, 4)])], brief=ask(question, 4))


def hour(recording: Path, content: RandomContent) -> LoadPlan:
    """Each minute has a spoken turn, frames, a typed question and silence. Nothing waits."""

    async def script(http: Any, api: str, weigh: Any, minutes: int = 60) -> dict[str, float]:
        tick, audio = _microphone(recording, content)
        silence = base64.b64encode(bytes(100 * audio["input"]["format"]["rate"])).decode()
        waits, sizes = [], []
        async with _opened(http, api, audio=audio) as session:
            for _ in range(minutes):
                for _ in range(_FRAMES_A_MINUTE):
                    await session.film(content)
                    await session.ask()
                await session.speak(tick, 0)
                await session.tell("input_audio_buffer.append", audio=silence)
                waits.append(await session.ask())
                sizes.append(weigh())
        third = max(1, minutes // 3)  # the first fills the context and the caches
        middle, last = slice(-2 * third, -third or None), slice(-third, None)
        return {
            "question_ms": median(waits[last]),
            "earlier_question_ms": median(waits[middle] or waits),
            "memory_growth_mb": (max(sizes[last]) - max(sizes[middle] or sizes)) / 1e6,
        }

    return LoadPlan([], script=script, brief=partial(script, minutes=1))
