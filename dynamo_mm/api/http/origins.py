"""Lets pages of the listed origins call the server from a browser, and no others."""

import ipaddress
import re
import socket
from urllib.parse import urlsplit

from aiohttp import web

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError

_PREFLIGHT_SECONDS = 600
# Addresses, and the names that no stranger can register.
_LOCAL_NAME = re.compile(r"[^.]*|[\d.]+|\[.*|.*\.(localhost|local|internal)")


class WebOrigins:
    def __init__(self, config: FrontendConfig) -> None:
        self._allowed = allowed = config.allowed_origins
        self._names = {config.host.lower(), socket.gethostname().lower()}
        self._names |= {urlsplit(origin).hostname or "" for origin in allowed}
        self._takes_any_name = config.needs_key or "*" in allowed

    def check_host(self, request: web.Request) -> None:
        """A page becomes our own origin by pointing its name at 127.0.0.1 (DNS rebinding)."""
        own = request.get_extra_info("sockname")
        if self._takes_any_name or request.secure or not own:
            return
        name, port = re.findall(r"(?s)(.*?)(:\d+)?\Z", request.host.lower())[0]
        # With no port, it was sent to a proxy in front of us.
        is_direct = (port or own[1] == 80) and ipaddress.ip_address(own[0]).is_loopback
        if is_direct and not (name in self._names or _LOCAL_NAME.fullmatch(name)):
            raise RequestError(
                f"A server without a key does not answer to the name {name[:80]!r}. Use localhost, "
                "or list that origin in --allowed-origins.",
                403,
            )

    def is_preflight(self, request: web.Request) -> bool:
        """A browser sends one without the API key."""
        asks = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        return asks and self._allows(request)

    def check(self, request: web.Request) -> None:
        """Any page may post a form, name a picture or open a WebSocket without a preflight."""
        headers = request.headers
        is_link = headers.get("Sec-Fetch-Mode") != "cors" and "Origin" not in headers
        if is_link and headers.get("Sec-Fetch-Site") == "cross-site":
            raise RequestError("A page of another site may not link to this route.", 403)
        starts_work = request.method == "POST" or "Upgrade" in headers
        if "Origin" not in headers or not starts_work or self._allows(request):
            return
        has_key = "Authorization" in headers or "X-Api-Key" in headers
        is_own = headers["Origin"].partition("://")[2] == request.host
        if not (is_own or has_key or request.content_type == "application/json"):
            raise RequestError("This page's origin is not in --allowed-origins.", 403)

    def answer_preflight(self, request: web.Request) -> web.Response:
        # A wildcard would not cover Authorization.
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
            "Access-Control-Allow-Headers": wanted if wanted.isascii() else "",
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def mark(self, request: web.Request, response: web.StreamResponse) -> None:
        """For every reply, so that a page can also read errors and streams."""
        response.headers.add("Vary", "Origin")
        if self._allows(request):
            origin = "*" if "*" in self._allowed else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and (origin in self._allowed or "*" in self._allowed)
