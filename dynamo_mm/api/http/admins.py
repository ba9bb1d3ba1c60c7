"""Who may change the server."""

import ipaddress

from aiohttp import web

from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER
from dynamo_mm.errors import RequestError

# Behind a proxy or in a browser, a loopback connection acts for someone else.
_ON_BEHALF_HEADERS = ("origin", "forwarded", "via", "x-real-ip", "x-forwarded-")


def is_admin(request: web.Request) -> bool:
    if request.app[SITE].config.api_keys:
        return request[CALLER].is_admin
    return (
        request.remote is not None
        and ipaddress.ip_address(request.remote).is_loopback
        and not any(name.lower().startswith(_ON_BEHALF_HEADERS) for name in request.headers)
    )


def require_admin(
    request: web.Request, deed: str, *, trusts_shared_key: bool = False, any_body: bool = False
) -> None:
    """Every client has a shared key, and a model's settings name the server's files."""
    config = request.app[SITE].config
    is_json = request.content_type == "application/json" or request.method == "DELETE"
    if config.api_keys:
        if not is_admin(request):
            raise RequestError(f"Only a key with admin: true may {deed}.", 403)
    elif not (
        (config.api_key and trusts_shared_key) or (is_admin(request) and (is_json or any_body))
    ):
        flag = "--api-key" if trusts_shared_key else "--api-keys"
        raise RequestError(
            f"Without {flag}, only a program on the server's own machine may {deed}"
            + ("." if any_body else ", and it must send application/json."),
            403,
        )
