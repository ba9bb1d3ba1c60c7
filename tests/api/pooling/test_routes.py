"""The forms that `/v1/embeddings`, `/v1/rerank` and `/score` take, and what they refuse."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from dynamo_mm.api.pooling.writer import RERANK, SCORE
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import StartupError
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.router.interface import Trace
from dynamo_mm.router.request import RoutedRequest
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.catalog import Catalog
from tests.api.client import image_part, picture, text_part, user, video_part
from tests.api.generation.harness import serving
from tests.api.pooling.test_models import SMALL_STEPS, TEXTS, close
from tests.api.test_openapi import CHECKS
from tests.router.test_faults import cut_off
from tests.support.asking import paused
from tests.support.media import data_url
from tests.support.pdfs import coloured_pdf


@pytest.fixture(scope="module")
def api(pooling):
    with serving(pooling("bert"), "aggregated") as served:
        yield served


def embed(api, given, **options):
    reply = api.openai.embeddings.create(model="", input=given, extra_body=options)
    return np.array([each.embedding for each in reply.data])


def test_texts_and_ids_alone_and_in_lists_give_the_same_vectors(api):
    vectors = embed(api, TEXTS)
    ids = [api.raw("/tokenize", {"prompt": text}).json()["tokens"] for text in TEXTS]
    close(embed(api, ids), vectors, 1e-6)
    for one in (TEXTS[1], ids[1], {"text": TEXTS[1]}):
        close(embed(api, one, encoding_format="float"), vectors[1:2], 1e-6)
    close(embed(api, None, messages=user(TEXTS[1])), vectors[1:2], 1e-6)
    short = vectors[:, :8]
    close(embed(api, TEXTS, dimensions=8), short / np.linalg.norm(short, axis=1, keepdims=True))
    close(embed(api, TEXTS, input_type="search_query"), embed(api, TEXTS, prompt_name="query"))
    assert api.raw("/v1/embeddings", {"input": TEXTS}).json()["usage"]["total_tokens"] == sum(
        map(len, ids)
    )


@pytest.mark.parametrize("name", ["bert", "qwen3_vl"])
def test_a_long_input_is_refused_by_its_index_or_truncated(pooling, name):
    with serving(pooling(name), "aggregated", engine={"max_seq_len": 100}) as api:
        with pytest.raises(openai.BadRequestError, match="100 tokens") as caught:
            embed(api, ["a", "x" * 120])
        assert (caught.value.param, caught.value.code) == ("input[1]", "context_length_exceeded")
        spare = api.raw("/v1/embeddings", {"input": "x"}).json()["usage"]["prompt_tokens"] - 1
        for options, limit in (({"truncate": True}, 100), ({"truncate_prompt_tokens": 60}, 60)):
            close(embed(api, "x" * 1_000_000, **options), embed(api, "x" * (limit - spare)))
        text, kept = "y" * 9000 + "x" * 60, "x" * (60 - spare)
        close(embed(api, text, truncate_prompt_tokens=60, truncation_side="left"), embed(api, kept))
        pair = {"query": "q", "documents": [text]}
        assert api.raw("/v1/rerank", pair).status == 400
        cut = api.raw("/v1/rerank", pair | {"truncate": True}).json()["results"]
        cohere = api.raw("/v2/rerank", pair).json()["results"]
        assert cohere[0]["relevance_score"] == pytest.approx(cut[0]["relevance_score"], abs=1e-4)


def test_other_servers_options_are_honoured_or_explained(api):
    unit, raw = (embed(api, "a", normalize=asked) for asked in (True, False))
    close(unit, raw / np.linalg.norm(raw))
    assert np.linalg.norm(raw) != pytest.approx(1)
    assert len(embed(api, "a", output_dimension=4)[0]) == 4
    error = api.raw("/v1/embeddings", {"input": [[99999]]}).json()["error"]
    assert "check_embedding_ctx_length=False" in error["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", {"title": "b"}]}, "input[1]"),
        ({"input": "a", "output_dtype": "int8"}, "output_dtype"),
        ({"input": ["20", 19, "21"]}, "input[1]"),
        ({"input": ["1"] * 16_385}, "input"),
        ({"input": ["a", "b", None]}, "input[2]"),
        ({"input": [[1], [99999]]}, "input[1]"),
        ({"input": "a", "dimensions": 25}, "dimensions"),
        ({"input": "a", "prompt_name": "other"}, "prompt_name"),
        ({"input": ["a", {"content": [image_part(picture(0))]}]}, "input[1]"),
    ],
)
def test_a_mistake_is_named(api, body, param):
    reply = api.raw("/v1/embeddings", body)
    assert (reply.status, reply.json()["error"]["param"]) == (400, param)


def test_a_reply_of_many_slices_holds_the_same_vectors(api):
    texts = [str(number) for number in range(400)]
    close(embed(api, texts, encoding_format="float"), embed(api, texts), 1e-6)


def test_inputs_that_have_ended_leave_the_collector_nothing_to_walk(api):
    def held():
        return sum(type(each) in (RoutedRequest, Trace) for each in gc.get_objects())

    gc.disable()
    try:
        before = held()
        embed(api, [str(number) for number in range(400)])
        assert held() - before < 10
    finally:
        gc.enable()


@pytest.mark.parametrize("route", [RERANK, SCORE])
def test_without_a_name_a_cross_encoder_comes_before_an_embedder(route):
    catalog, caller = Catalog(), Caller(Standing())
    services = [
        SimpleNamespace(
            name=task, facts=SimpleNamespace(task=task), adapters={}, config=FrontendConfig(task)
        )
        for task in ("generate", "embed", "rerank")
    ]
    catalog.set_services(services, services)
    assert asyncio.run(catalog.describe(caller, None, route.tasks)).name == "rerank"
    assert asyncio.run(catalog.describe(caller, "embed", route.tasks)).name == "embed"
    catalog.set_services(services[:2], services[:2])
    assert asyncio.run(catalog.describe(caller, None, route.tasks)).name == "embed"


def test_ranks_and_scores_agree(pooling):
    with serving(pooling("bert_scores"), "aggregated") as api:
        data = api.raw("/score", {"text_1": "Where?", "text_2": TEXTS}).json()["data"]
        best = sorted(data, key=lambda each: -each["score"])[:2]
        body = {"query": "Where?", "documents": [{"text": text} for text in TEXTS], "top_n": 2}
        results = api.raw("/v2/rerank", body).json()["results"]
        assert [each["document"]["text"] for each in results] == [TEXTS[e["index"]] for e in best]
        close([each["relevance_score"] for each in results], [each["score"] for each in best])
        cut = {"query": "Where?", "documents": ["xyz" * 500], "max_tokens_per_doc": 3}
        (short,) = api.raw("/score", {"queries": "Where?", "documents": "xyz"}).json()["data"]
        close(api.raw("/v1/rerank", cut).json()["results"][0]["relevance_score"], short["score"])
        assert api.raw("/score", {"text_1": ["a", "b"], "text_2": TEXTS}).status == 400
        assert (
            "It serves /v1/rerank and /score"
            in api.raw("/v1/embeddings", {"input": "a"}).body.decode()
        )


def test_a_route_that_a_model_cannot_serve_names_those_it_can(api, scripted):
    with pytest.raises(openai.BadRequestError, match="It serves /v1/embeddings"):
        api.chat("Hi")
    with pytest.raises(openai.BadRequestError, match="It serves /v1/chat/completions"):
        embed(scripted.client, "a")


def test_pages_and_clips_have_vectors(pooling):
    with serving(pooling("qwen3_vl"), "epd") as api:
        pdf = user([{"type": "file", "file": {"file_data": data_url(coloured_pdf(2))}}])
        vectors = [
            embed(api, None, messages=pdf, media_io_kwargs={"document": {"pages": n}})
            for n in (1, 2)
        ]
        for rate in (0, 0.5):
            vectors.append(
                embed(
                    api,
                    None,
                    messages=user([video_part(0), text_part("A clip")]),
                    video_pruning_rate=rate,
                )
            )
        assert len(np.unique(np.concatenate(vectors).round(3), axis=0)) == 4


@pytest.mark.parametrize(
    ("name", "topology", "role"),
    [("bert", "aggregated", "aggregated"), ("mistral", "split", "prefill")],
)
def test_no_input_is_lost_when_a_worker_dies(pooling, name, topology, role):
    with serving(pooling(name), topology, engine=SMALL_STEPS) as api, ThreadPoolExecutor() as pool:
        worker = api.deployment.workers[f"{role}-0"]
        with paused(worker, lambda stats: stats.steps >= 2) as reached:
            vectors = pool.submit(embed, api, TEXTS * 5)
            assert reached.wait(30)
            api.deployment.add_worker(role)
            cut_off(api.deployment, worker)
        worker.kill()
        close(vectors.result(), np.tile(embed(api, TEXTS), (5, 1)))
        assert api.metric("dynamo_frontend_model_migration_total")


def test_the_task_follows_the_checkpoint_unless_it_is_named(pooling, checkpoint):
    assert open_model(checkpoint("qwen3")).pooling is None
    assert open_model(checkpoint("qwen3"), task="embed").pooling.method == "lasttoken"
    assert open_model(pooling("qwen3_answers"), task="generate").pooling is None
    for task, cause in {"generate": "cannot generate", "rerank": "no head"}.items():
        with pytest.raises(StartupError, match=cause):
            open_model(pooling("bare_bert"), task=task)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/score"])
def test_replies_fit_the_spec_and_no_generated_body_gives_a_server_error(api, path):
    operation = schemathesis.openapi.from_url(f"{api.url}/openapi.json")[path]["post"]
    good = {"/v1/embeddings": {"input": "a"}, "/v1/rerank": {"query": "a", "documents": ["b"]}}.get(
        path, {"queries": "a", "documents": "b"}
    )
    assert (
        operation.Case(body=good).call_and_validate(checks=CHECKS, timeout=120).status_code == 200
    )
    quick = {"max_examples": 15, "deadline": None, "phases": [Phase.generate]}

    @settings(derandomize=True, suppress_health_check=list(HealthCheck), **quick)
    @given(operation.as_strategy())
    def check(case):
        for name, value in dict(case.body).items():
            case.body = {**good, name: value}
            case.call_and_validate(checks=CHECKS, timeout=120)

    check()
