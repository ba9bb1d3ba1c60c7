"""Documents in requests, in every topology."""

import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pypdfium2
import pytest

from dynamo_mm import Client
from dynamo_mm.cli.main import main
from dynamo_mm.media.documents import files
from tests.api.client import image_part, text_part, user
from tests.api.generation.harness import serving
from tests.router.test_faults import cut_off
from tests.support.asking import paused
from tests.support.local import TOPOLOGIES
from tests.support.media import data_url
from tests.support.pdfs import block, coloured_pdf, endless, in_absent_font, pdf_bytes

PDF = coloured_pdf(3)
DRAWN = "dynamo_frontend_pages_drawn_total"


def about(content, question="What?"):
    file = {"filename": "a.pdf", "file_data": data_url(content, "application/pdf")}
    return user([{"type": "file", "file": file}, text_part(question)])


def scores(api, messages):
    reply = api.chat(messages, logprobs=True, max_tokens=6, ignore_eos=True)
    return pytest.approx([entry.logprob for entry in reply.choices[0].logprobs.content], abs=1e-4)


@pytest.fixture(scope="module")
def expected(checkpoint):
    """The answer about pictures of the pages, at this model's 64 pixels."""
    pages = [page.render(64 / 200).to_pil() for page in pypdfium2.PdfDocument(PDF)]
    with serving(checkpoint("smolvlm"), "aggregated") as api:
        return scores(api, user([*map(image_part, pages), text_part("What?")])).expected


@pytest.mark.parametrize("topology", [*TOPOLOGIES, {"encode": 2, "aggregated": 1}], ids=str)
def test_a_second_question_draws_and_encodes_nothing(checkpoint, expected, topology):
    # Without a cache in the frontend, only the workers' can spare the drawing.
    with serving(checkpoint("smolvlm"), topology, frontend={"mm_processor_cache_gb": 0}) as api:
        assert scores(api, about(PDF)) == expected
        drawn = api.metric(DRAWN)
        with api.counting() as moved:
            api.chat([{"role": "system", "content": "Other."}, *about(PDF, "Why?")], max_tokens=2)
        assert (api.metric(DRAWN), moved["tiles_encoded"]) == (drawn, 0) and drawn >= 3
        encoders = [w for w in api.deployment.workers.values() if w.role == "encode"]
        assert all(worker.server.stats.tiles_encoded for worker in encoders)


def test_a_missing_font_is_named_before_a_stream_begins(checkpoint):
    with (
        serving(checkpoint("smolvlm"), "split") as api,
        pytest.raises(openai.BadRequestError, match="font 'Absent'"),
    ):
        api.chat(about(in_absent_font("ก")), stream=True)


def test_pages_are_drawn_again_for_a_new_worker(checkpoint, expected):
    with serving(checkpoint("smolvlm"), "split", frontend={"mm_processor_cache_gb": 0}) as api:
        worker = api.deployment.workers["prefill-0"]
        with ThreadPoolExecutor() as pool:
            with paused(worker, lambda stats: stats.tiles_encoded) as reached:
                answer = pool.submit(scores, api, about(PDF))
                assert reached.wait(30)
                api.deployment.add_worker("prefill")
                cut_off(api.deployment, worker)
            worker.kill()
            assert answer.result() == expected


def test_a_page_that_hangs_costs_only_its_own_request(checkpoint, expected, monkeypatch):
    monkeypatch.setattr(files, "PDFIUM_SECONDS", 6)
    with serving(checkpoint("smolvlm"), "epd") as api, ThreadPoolExecutor() as pool:
        bad = pool.submit(api.chat, about(pdf_bytes(block(), endless)), stream=True)
        assert scores(api, about(PDF)) == expected
        with pytest.raises(openai.BadRequestError, match="Page 2 of the PDF"):
            bad.result()


def test_every_way_in_gives_the_same_prompt(scripted, tmp_path):
    wanted = scripted.prompt_for(about(PDF))
    data = base64.b64encode(PDF).decode()
    file = {"type": "input_file", "filename": "a.pdf", "file_data": data}
    scripted.client.raw(
        "/v1/responses", {"input": user([file, {"type": "input_text", "text": "What?"}])}
    )
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    document = {"type": "document", "source": source}
    scripted.client.raw("/v1/messages", {"messages": user([document, text_part("What?")])})
    (tmp_path / "a.pdf").write_bytes(PDF)
    assert (
        main(["chat", "--url", scripted.client.url, "--file", str(tmp_path / "a.pdf"), "What?"])
        == 0
    )
    with Client(scripted.client.url) as client:
        client.generate(tmp_path / "a.pdf", "What?")
    prompts = [generation.prompt for generation in scripted.backend.generations]
    assert [prompt.items for prompt in prompts] == [wanted.items] * 5 and len(wanted.items) == 3
