"""CORS: lets pages of the listed origins call the server from a browser."""

from collections.abc import Collection

from aiohttp import web

from dynamo_mm.errors import RequestError

_PREFLIGHT_SECONDS = 600


class WebOrigins:
    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = allowed

    def is_preflight(self, request: web.Request) -> bool:
        """A browser sends one without the API key."""
        asks = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        return asks and self._allows(request)

    def check(self, request: web.Request) -> None:
        """Any page may post a form or plain text without a preflight, and so start work here."""
        headers = request.headers
        if "Origin" not in headers or request.method != "POST" or self._allows(request):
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
