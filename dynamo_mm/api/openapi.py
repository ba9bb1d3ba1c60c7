"""The document at `/openapi.json`, made from the classes that validate the requests."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from dynamo_mm.api.table import HttpRoute


def document(routes: Sequence[HttpRoute], needs_key: bool) -> dict[str, Any]:
    models = {m: None for each in routes for m in (each.errors.schema, each.body, each.reply) if m}
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = route.path.replace(":.+", "")
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, needs_key)
    return {
        "openapi": "3.1.0",
        "info": {"title": "dynamo-mm", "version": version("dynamo-mm")},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _content(model: type[BaseModel] | None, kind: str = "application/json") -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"} if model else {"type": "object"}
    return {kind: {"schema": schema}}


def _operation(route: HttpRoute, needs_key: bool) -> dict[str, Any]:
    content = _content(route.reply) if route.reply or not route.text_type else {}
    if route.text_type:
        content[route.text_type] = {"schema": {"type": "string"}}
    if route.stream_type:
        content[route.stream_type] = {}
    responses = {
        "200": {"description": "Success", "content": content},
        "default": {
            "description": "A refusal or a failure",
            "content": _content(route.errors.schema),
        },
    }
    if route.path == "/health":
        responses["503"] = {"description": "No request can be served", "content": content}
    operation: dict[str, Any] = {"summary": route.summary, "responses": responses}
    if route.body:
        operation["requestBody"] = {
            "required": True,
            "content": _content(route.body, route.body_type),
        }
    parameters = [("path", name, "string") for name in re.findall(r"{(\w+)", route.path)]
    operation["parameters"] = [
        {"in": place, "name": name, "required": place == "path", "schema": {"type": kind}}
        for place, name, kind in (*parameters, *(("query", *each) for each in route.query))
    ]
    if needs_key and not route.is_open:
        operation["security"] = [{"apiKey": []}]
    return operation
