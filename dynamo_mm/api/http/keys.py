"""Tells from a request's headers whom it comes from."""

import json
import logging
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import unquote

from dynamo_mm.api.http.usage import UsageReporter
from dynamo_mm.api.orders import Order
from dynamo_mm.config.api_keys import ApiKey, digest_of, read_api_keys
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.config.values import suggestion
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.serving.allowance import Allowance
from dynamo_mm.serving.caller import Caller

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_PROTOCOLS = "Sec-WebSocket-Protocol"


class Keys:
    """Keys are compared by their hashes, so the time that takes tells nothing about them."""

    def __init__(self, config: FrontendConfig, order: Order) -> None:
        self.usage = UsageReporter(order)
        self._shared = digest_of(config.api_key) if config.api_key else None
        self._file = config.api_keys
        self._allowances: dict[bytes, Allowance] = {}
        self._checked = time.monotonic()
        self._served: Collection[str] | None = None
        self._unserved: set[str] = set()
        if self._file:
            self._version = _version_of(self._file)
            self._read(self._file)

    def identify(self, headers: Mapping[str, str]) -> Caller:
        is_batch = headers.get("X-Priority", "").lower() == "batch"
        if self._file:
            self._follow(self._file)
            for digest in _offered(headers):
                if allowance := self._allowances.get(digest):
                    key = allowance.key
                    return Caller(Standing(key.tenant, key.weight, 0, is_batch), allowance)
        elif self._shared is None or self._shared in _offered(headers):
            # A header may hold bytes that are no text.
            tenant = headers.get("X-Tenant-Id", "").encode(errors="backslashreplace").decode()
            return Caller(Standing(tenant, is_batch=is_batch))
        raise RequestError(
            "Send the API key as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'.", 401
        )

    def recall(self, text: str) -> Caller:
        """From `Caller.as_json`. Its work goes on even if its key has since been removed."""
        stored, allowance = json.loads(text), None
        if self._file:
            self._follow(self._file)
        if key := stored["key"]:
            digest = bytes.fromhex(key.pop("sha256"))
            allowance = self._allowances.get(digest) or self.usage.allow(digest, ApiKey(**key))
        return Caller(Standing(**stored["standing"]), allowance, tuple(stored["trace"].items()))

    def is_revoked(self, caller: Caller) -> bool:
        own = caller.allowance
        return bool(self._file and own and own.digest not in self._allowances)

    def expect(self, served: Collection[str]) -> None:
        """Warns once of each model that a key names and the server lacks."""
        named = {name for each in self._allowances.values() for name in each.key.models or ()}
        self._served, earlier, self._unserved = served, self._unserved, named - {*served}
        for name in sorted(self._unserved - earlier):
            hint = suggestion(name, served)
            logger.warning("%s names the model %r, which is not served%s", self._file, name, hint)

    def _follow(self, file: Path) -> None:
        if time.monotonic() - self._checked < _CHECK_SECONDS:
            return
        self._checked = time.monotonic()
        earlier, self._version = self._version, _version_of(file)
        if earlier != self._version:
            try:
                self._read(file)
                logger.info("%s now has %d keys", file, len(self._allowances))
            except StartupError as error:
                logger.error("The earlier keys stay in use: %s", error)

    def _read(self, file: Path) -> None:
        keys, earlier = read_api_keys(file), self._allowances
        self._allowances = {
            d: earlier.get(d) or self.usage.allow(d, key) for d, key in keys.items()
        }
        for digest, key in keys.items():
            self._allowances[digest].key = key
        if self._served is not None:
            self.expect(self._served)


def _offered(headers: Mapping[str, str]) -> list[bytes]:
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    # Anthropic's clients send the second.
    offers = given if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")
    # A browser's WebSocket can send no headers of its own.
    named = re.findall(r"openai-insecure-api-key\.([^\s,]+)", headers.get(_PROTOCOLS, ""))
    return [digest_of(offer.strip()) for offer in (*offers, *map(unquote, named[:1]))]


def _version_of(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
