"""Ollama's routes that list and describe models."""

import asyncio
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import Field, model_validator

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER, json_response, read_body
from dynamo_mm.api.ollama.writer import moment
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.registry import open_model
from dynamo_mm.serving.body import Body, Label
from dynamo_mm.serving.catalog import Listed
from dynamo_mm.serving.facts import ModelFacts
from dynamo_mm.serving.prompt.template import ChatTemplate

# Clients choose features by it, so it is that of the Ollama whose API this is.
_VERSION = "0.33.0"
_FOR_EVER = 100 * 365 * 86400
_ABILITIES = {"generate": ["completion", "tools"], "embed": ["embedding"]}
_SENSES = {"image": "vision", "audio": "audio"}


class NamedModel(Body):
    model: Label = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _take_name(cls, data: Any) -> Any:
        """Ollama's own command sends the older `name`, beside an empty `model`."""
        if isinstance(data, dict) and "name" in data:
            data = dict(data)
            name = data.pop("name")
            data["model"] = data.get("model") or name
        return data


class OllamaVersion(ReplySchema):
    version: str


class OllamaModels(ReplySchema):
    models: list[dict[str, Any]]


class OllamaDescription(ReplySchema):
    details: dict[str, Any]
    model_info: dict[str, Any]
    capabilities: list[str]
    template: str
    parameters: str
    modelfile: str
    modified_at: str


async def version(request: web.Request) -> web.Response:
    return json_response({"version": _VERSION})


async def tags(request: web.Request) -> web.Response:
    """Speech models and rerankers have no route here."""
    listed = await request.app[SITE].catalog.listing(request[CALLER])
    usable = (each for each in listed if each.facts.task in _ABILITIES)
    rows = [_row(each) | {"modified_at": moment(each.facts.modified)} for each in usable]
    return json_response({"models": rows})


async def running(request: web.Request) -> web.Response:
    catalog, rows = request.app[SITE].catalog, []
    for name, target in catalog.targets(request[CALLER]):
        service, idleness = target.service, target.service.activity.idleness()
        left = idleness.keep_seconds - idleness.seconds if catalog.library else _FOR_EVER
        more = {
            "expires_at": moment(time.time() + min(left, _FOR_EVER)),
            "size_vram": service.facts.size * service.backend.towers_on_gpu,
            "context_length": service.max_tokens,
        }
        if name == target.name:  # an alias takes no memory
            rows.append(_row(Listed(name, service.facts, target)) | more)
    return json_response({"models": rows})


async def show(request: web.Request) -> web.Response:
    """Clients ask this of every model that they list, so it loads none."""
    with await request[CALLER].admitted():
        name = (await read_body(request, NamedModel)).model
        _, facts, target, stored = await request.app[SITE].catalog.describe(request[CALLER], name)
        if target and facts.task == "generate":
            prompts = target.service.prompts
            thinks = prompts.reasons or prompts.takes_effort
        else:
            thinks = stored is not None and await asyncio.to_thread(_thinks, stored.folder)
    context = target.service.max_tokens if target else facts.context
    senses = [_SENSES[each] for each in facts.modalities if each in _SENSES]
    abilities = [*_ABILITIES.get(facts.task, ()), *senses]
    defaults = {"num_ctx": context, **facts.sampling}
    lines = (f"{key.replace('repetition', 'repeat')} {value}" for key, value in defaults.items())
    return json_response(
        {
            "details": _details(facts),
            "model_info": {
                "general.architecture": facts.family,
                "general.parameter_count": facts.parameters,
                f"{facts.family}.context_length": context,
                f"{facts.family}.embedding_length": facts.width,
            },
            "capabilities": abilities + ["thinking"] * (thinks and facts.task == "generate"),
            "template": "{{ .Prompt }}",  # as Ollama gives it for a template that is not Go's
            "parameters": "\n".join(lines),
            "modelfile": "",
            "modified_at": moment(facts.modified),
        }
    )


async def refuse_management(request: web.Request) -> web.Response:
    raise RequestError(
        f"{request.path} is not supported: this server never changes or removes a model's files. "
        "Use Ollama itself, or the `hf` command."
    )


@lru_cache(1024)
def _thinks(folder: Path) -> bool:
    try:
        tokenizer = open_model(folder, settings_only=True).load_tokenizer()
    except StartupError as error:
        raise RequestError(f"This model cannot be served: {error}", 409, param="model") from None
    return bool(tokenizer.chat_template) and ChatTemplate(tokenizer, {}).reasons


def _row(model: Listed) -> dict[str, Any]:
    """Open WebUI adds :latest to a name without a tag, and then looks for it in the list."""
    name = model.name if ":" in model.name else f"{model.name}:latest"
    facts = model.facts
    return {
        "name": name,
        "model": name,
        "size": facts.size,
        "digest": facts.digest,
        "details": _details(facts),
    }


def _details(facts: ModelFacts) -> dict[str, Any]:
    count = facts.parameters
    return {
        "parent_model": "",
        "format": facts.file_format,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": facts.number_format,
    }
