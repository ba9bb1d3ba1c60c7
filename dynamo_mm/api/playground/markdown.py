"""Renders the playground's answers. A model's own HTML stays text, and no picture is linked."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from aiohttp import web
from pydantic import Field

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.wire import json_response, read_body
from dynamo_mm.serving.body import Body

_RENDERER = ThreadPoolExecutor(1)  # more would take turns from the loop


class MarkdownRequest(Body):
    text: str = Field(max_length=200_000)


class RenderedMarkdown(ReplySchema):
    html: str


async def render_markdown(request: web.Request) -> web.Response:
    text = (await read_body(request, MarkdownRequest)).text
    html = await asyncio.wrap_future(_RENDERER.submit(lambda: _parser().render(text)))
    # The page's policy forbids inline styles. Quotes in the text itself are escaped.
    return json_response({"html": html.replace(' style="text-align:', ' align="')})


@cache
def _parser() -> Any:
    from markdown_it import MarkdownIt

    return MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable("image")
