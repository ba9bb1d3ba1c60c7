"""The published spec is true, and nothing that it can be fuzzed into gives a 5xx."""

import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.api.batches.jobs import begin, chat_body, ended
from tests.api.client import CLOCK, user
from tests.api.scripted import HANG, scripted_server

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
OPTIONS = {"max_tokens": 4, "n": 2, "nvext": {"extra_fields": ["timing", "worker_id"]}}
ELSEWHERE = "audio|realtime|convert|embed|rerank|score|cancel|digest|files|batches"
ELSEWHERE += "|/api/(copy|create|delete|push)"
GOOD_BODIES = {
    "/v1/chat/completions": {"messages": user("?"), "logprobs": True, "tools": [CLOCK], **OPTIONS},
    "/v1/completions": {"prompt": "?", "logprobs": 1, **OPTIONS},
    "/v1/responses": {"input": "?"},
    "/v1/messages": {"messages": user("?"), "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": user("?")},
    "/api/chat": {"messages": user("?"), "logprobs": True, "tools": [CLOCK], "stream": False},
    "/api/generate": {"prompt": "?", "stream": False},
    "/api/show": {"model": "tiny"},
    "/api/pull": {"model": "tiny"},
    "/tokenize": {"prompt": "?", "return_token_strs": True},
    "/detokenize": {"tokens": [1]},
    "/markdown": {"text": "*?*"},
    "/scale": {"decode": 1},
    "/models/{model}": {"model": "a/b"},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "a"},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
}


@pytest.fixture(scope="module")
def spec(checkpoint):
    async def resize(order, counts=None, *more):
        """Any count will do."""

    # A text-only server fetches nothing, whatever link the fuzzer makes up.
    with scripted_server(checkpoint("llama"), resize, text_only=True) as server:
        yield schemathesis.openapi.from_url(f"{server.client.url}/openapi.json"), server


def test_every_route_is_described_and_answers_as_described(spec):
    schema, server = spec
    schema.validate()
    routes = server.frontend._app.router.routes()
    served = {(r.resource.canonical, r.method.lower()) for r in routes if r.method != "HEAD"}
    paths = schema.raw_schema["paths"]
    assert served == {(path, method) for path in paths for method in paths[path]}
    # Those need other models or a supervisor, and have tests of their own.
    for path, method in (r for r in served if not re.search(ELSEWHERE, r[0])):
        fields = (
            {"body": GOOD_BODIES[path]} if method in ("post", "put") and path in GOOD_BODIES else {}
        )
        if "{model}" in path:
            fields["path_parameters"] = {"model": "tiny"}
        elif "{response_id}" in path:
            stored = server.client.raw("/v1/responses", {"input": "?"}).json()
            fields["path_parameters"] = {"response_id": stored["id"]}
        assert (
            schema[path][method]
            .Case(**fields)
            .call_and_validate(checks=CHECKS, timeout=120)
            .status_code
            == 200
        )


def test_files_and_batches_are_as_described(spec):
    schema, server = spec
    batch = ended(server.client.openai, begin(server.client.openai, [chat_body()]))
    named = {"file_id": batch.output_file_id, "batch_id": batch.id}
    for operation in (result.ok() for result in schema.get_all_operations()):
        if re.search("files|batches", path := operation.path) and operation.method == "get":
            own = {name: value for name, value in named.items() if name in path}
            reply = operation.Case(path_parameters=own).call_and_validate(
                checks=CHECKS, timeout=120
            )
            assert reply.status_code == 200


def test_a_background_response_is_as_described_at_every_stage(spec):
    schema, server = spec
    server.backend.say("half", HANG)

    def call(path, method="get", **fields):
        return schema[path][method].Case(**fields).call_and_validate(checks=CHECKS, timeout=120)

    begun = call("/v1/responses", "post", body={"input": "?", "background": True}).json()
    stored, named = "/v1/responses/{response_id}", {"response_id": begun["id"]}
    assert call(stored, path_parameters=named).json()["status"] == "in_progress"
    assert call(f"{stored}/cancel", "post", path_parameters=named).json()["status"] == "cancelled"
    query = {"stream": "true", "starting_after": 0}
    assert {each.name for each in schema[stored]["get"].query} == {*query}
    assert "response.incomplete" in call(stored, path_parameters=named, query=query).text
    server.backend.say("ok")


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", GOOD_BODIES)
def test_no_generated_body_gives_a_server_error(spec, path, mode):
    @settings(
        max_examples=15,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(spec[0][path]["put" if "{" in path else "post"].as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(checks=CHECKS, timeout=120)
        if isinstance(body := case.body, dict):
            # One bad field ends a request early, so each is also tried in a good body.
            for name, value in body.items():
                case.body = {**GOOD_BODIES[path], name: value}
                case.call_and_validate(checks=CHECKS, timeout=120)

    check()
