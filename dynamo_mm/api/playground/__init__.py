"""The page at `/`. It holds no data, so it needs no API key: it asks for one."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from aiohttp import web


async def playground(request: web.Request) -> web.Response:
    page, policy = _assemble()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}
    return web.Response(text=page, content_type="text/html", headers=headers)


@cache
def _assemble() -> tuple[str, str]:
    """The page, and a policy under which it runs only its own code and talks only to us."""
    html, style, script = map(_joined, (".html", ".css", ".js"))
    page = html.replace("</style>", f"{style}</style>").replace("</script>", f"{script}</script>")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src blob: data:; media-src blob:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    )
    return page, policy


def _joined(ending: str) -> str:
    """The scripts are one module. `page.js` comes first, since the others use what it declares."""
    parts = [each for each in files(__name__).iterdir() if each.name.endswith(ending)]
    parts.sort(key=lambda each: (each.name != f"page{ending}", each.name))
    return "\n".join(each.read_text("utf-8") for each in parts)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
