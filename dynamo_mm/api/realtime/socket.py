"""The life of a session's WebSocket."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from dynamo_mm.api.http.faults import shutting_down
from dynamo_mm.api.http.site import SITE, Site
from dynamo_mm.api.http.wire import CALLER
from dynamo_mm.api.realtime.body import LiveSettings
from dynamo_mm.api.realtime.line import LiveLine
from dynamo_mm.api.realtime.session import LiveSession
from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.media.requester import requester
from dynamo_mm.offload import offload
from dynamo_mm.serving.body import check_values, load_json, validate

_LARGEST_EVENT = 32 * MB
_INLINE_BYTES = 128 * 1024
_IDLE_SECONDS = 900
_LOOK_SECONDS = 0.5  # between looks at whether the server is stopping
_GOODBYE_SECONDS = 1.0
_KEPT_EVENTS = ("input_audio_buffer.append", "conversation.item.create", "session.update")

# Its one warning quotes the subprotocols that a client has offered, and so its key.
logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)


async def realtime(request: web.Request) -> web.StreamResponse:
    site, caller, query = request.app[SITE], request[CALLER], request.query
    socket = web.WebSocketResponse(
        timeout=_GOODBYE_SECONDS,
        protocols=["realtime"],
        compress=False,
        max_msg_size=_LARGEST_EVENT,
    )
    if not socket.can_prepare(request):
        raise RequestError("This route takes only a WebSocket.")
    if site.draining:
        raise shutting_down()
    settings: dict[str, Any] = {
        "type": "transcription" if query.get("intent") == "transcription" else "realtime",
        "model": query.get("model") or None,
        "audio": {"input": {"turn_detection": {}}},
    }
    line = LiveLine(site, caller)
    with line.place:
        await line.admit()
        session = LiveSession(line, validate(LiveSettings, settings))
        await session.open()
        await socket.prepare(request)
        code = WSCloseCode.SERVICE_RESTART  # also when a stop cuts it short
        site.live_claims.add(claim := requester().claim)
        try:
            code = await _talk(socket, line, session)
        finally:
            site.live_claims.remove(claim)
            session.close()
            for task in line.tasks:
                task.cancel()
            await asyncio.gather(*line.tasks, return_exceptions=True)
            with suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await line.flush(socket)
                    await socket.close(code=code)
    return socket


async def _talk(socket: web.WebSocketResponse, line: LiveLine, session: LiveSession) -> WSCloseCode:
    sending = asyncio.create_task(line.keep_sending(socket))
    listening = asyncio.create_task(_listen(socket, line, session))
    try:
        done, _ = await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result() or WSCloseCode.OK
    except (ConnectionError, TimeoutError):
        return WSCloseCode.POLICY_VIOLATION
    finally:
        sending.cancel()
        listening.cancel()


async def _listen(
    socket: web.WebSocketResponse, line: LiveLine, session: LiveSession
) -> WSCloseCode:
    """It reads the next event only once the last is dealt with, so a flood waits in its sender."""
    site, claim, heard_at = line.site, requester().claim, time.monotonic()
    while True:
        await line.room()
        await asyncio.sleep(0)
        if site.draining and not session.is_busy:
            line.complain(shutting_down())
            return WSCloseCode.SERVICE_RESTART
        if site.keys.is_revoked(line.caller):
            line.complain(RequestError("The session's key has been removed.", 401))
            return WSCloseCode.POLICY_VIOLATION
        try:
            message = await socket.receive(_LOOK_SECONDS)
        except TimeoutError:
            if session.is_answering or time.monotonic() - heard_at < _IDLE_SECONDS:
                continue
            line.complain(RequestError(f"No event has come for {_IDLE_SECONDS} s.", 408))
            return WSCloseCode.OK
        if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            return WSCloseCode.OK
        heard_at, event, data = time.monotonic(), {}, message.data
        try:
            event = await offload(len(data) > _INLINE_BYTES, partial(_parse, data))
            if event.get("type") in _KEPT_EVENTS:
                _keep(site, session.size + len(data))
            await session.handle(event)
            if event["type"] != "input_audio_buffer.append":  # which is too frequent to count twice
                claim.hold_media(min(0, session.size - claim.held))
        except Exception as error:
            own_id = event.get("event_id")
            line.complain(error, own_id[:1024] if isinstance(own_id, str) else None)


def _keep(site: Site, size: int) -> None:
    """Sessions last long, so together they get only what large requests leave free."""
    claim = requester().claim
    more = size - claim.held
    if more > 0:
        free = site.memory.capacity / 4 - sum(each.held for each in site.live_claims) - more
        tenant = claim.standing.tenant
        own = more + sum(each.held for each in site.live_claims if each.standing.tenant == tenant)
        if free < (own if tenant else 0):  # no tenant takes more than it leaves
            raise RequestError("Live sessions hold all of their memory (--request-memory-mb).", 429)
    claim.hold_media(more)


def _parse(data: str | bytes) -> dict[str, Any]:
    check_values(raw := data.encode() if isinstance(data, str) else data)
    try:
        event = load_json(raw)
    except ValueError as error:
        raise RequestError(f"The event is not valid JSON: {error}.") from None
    if not isinstance(event, dict):
        raise RequestError("An event must be a JSON object.")
    return event
