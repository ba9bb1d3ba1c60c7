"""`POST /digest`: which version of a linked or local file the server would read now."""

from aiohttp import web

from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.routes.tokens import asking
from dynamo_mm.server.http.wire import json_response
from dynamo_mm.server.schema.options import ModelRequest


class DigestRequest(ModelRequest):
    url: str


async def digest(catalog: Catalog, request: web.Request) -> web.Response:
    async with asking(catalog, request, DigestRequest) as (service, body):
        return json_response({"digest": (await service.media.digest(body.url)).hex()})
