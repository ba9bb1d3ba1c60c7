"""One log for all processes. Actors write their records as JSON, and Ray carries those lines."""

import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_MARK = "dynamo-mm:"
_ROLE = re.compile(r"([a-z]+)-\d+(\.\d+)?$")
_RAY_MARK = ":info_message:"
_TEXT = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")
_relayed = logging.getLogger("dynamo_mm.actors")


def about(request_id: str, **more: Any) -> dict[str, Any]:
    """A logging call's `extra`, for fields of the JSON format."""
    return {"fields": {"request_id": request_id, **more}}


class _Json(logging.Formatter):
    def __init__(self, name: str, mark: str = "") -> None:
        super().__init__()
        self._source, self._mark = _source(name, os.getpid()), mark

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **self._source,
            "request_id": REQUEST_ID.get(),
            "message": super().format(record),
            **getattr(record, "fields", {}),
        }
        return self._mark + json.dumps({key: item for key, item in entry.items() if item != ""})


def set_up(level: str = "info", form: str = "text") -> None:
    """For a command. A program that uses the Python API sets up logging itself."""
    logging.basicConfig()
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:
            handler.setFormatter(_Json("supervisor") if form == "json" else _TEXT)
    logging.captureWarnings(True)
    logging.getLogger("dynamo_mm").setLevel(level.upper())


def set_up_actor(name: str, level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(name, _MARK))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("dynamo_mm").setLevel(level)


def relay(batch: Mapping[str, Any], **_: Any) -> None:
    """Takes the place of Ray's printer. Bare output, such as a crash's, shows at any level."""
    pid = batch.get("pid")
    name = batch.get("actor_name") or "ray"
    node = {} if batch.get("ip") == batch.get("localhost") else {"node": batch.get("ip")}
    for line in filter(str.strip, batch.get("lines", ())):
        message = line.removeprefix(_RAY_MARK)
        entry = {"level": "warning", **_source(name, pid), "request_id": "", "message": message}
        if line.startswith(_MARK):
            with suppress(ValueError):  # native output may have cut into it
                entry |= json.loads(line.removeprefix(_MARK))
        entry |= node
        level = logging.getLevelNamesMapping().get(entry["level"].upper(), logging.WARNING)
        origin = f"{entry['worker']} pid={pid}" + "".join(f", ip={ip}" for ip in node.values())
        request_id, message = entry["request_id"], entry["message"]
        text = f"({origin}) " + (message if request_id in message else f"{request_id} {message}")
        record = _relayed.makeRecord(
            _relayed.name, level, "", 0, text, (), None, extra={"fields": entry}
        )
        _relayed.handle(record)


def _source(name: str, pid: Any) -> dict[str, Any]:
    role = _ROLE.search(name)
    return {"role": role[1] if role else name, "worker": name, "pid": pid}
