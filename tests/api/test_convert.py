"""`POST /v1/convert`, and a document's text in a prompt."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx2
import openai
import pytest

from dynamo_mm.cli.main import main
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.documents import served
from tests.api.client import text_part, user
from tests.api.scripted import HANG, scripted_server
from tests.support.media import data_url
from tests.support.office import slides, word_file
from tests.support.pdfs import block, coloured_pdf
from tests.support.report import SENTENCES, report_pdf
from tests.support.waiting import wait_until

SCAN = block(box=(0, 0, 600, 700))
NOON = SENTENCES["Library hours"]


def server_of(family):
    @pytest.fixture(scope="module")
    def server(checkpoint):
        with scripted_server(checkpoint(family)) as scripted:
            yield scripted

    return server


reader, viewer, text_model = map(server_of, ("lighton_ocr", "llava", "llama"))


def post(server, content, headers=None, **fields):
    url = f"{server.client.url}/v1/convert"
    return httpx2.post(
        url, files={"file": content}, data=fields, headers=headers, timeout=60, trust_env=False
    )


def file_part(content):
    return {"type": "file", "file": {"file_data": base64.b64encode(content).decode()}}


def test_every_format_is_what_the_command_writes(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.pdf").write_bytes(content := report_pdf(SCAN))
    reader.backend.say("# Scanned\n\nWords")
    for suffix in ("md", "json", "jsonl"):
        assert main(["convert", "a.pdf", "-o", f"a.{suffix}", "--url", reader.client.url]) == 0
    text, blocks, chunks = (
        Path(f"a.{each}").read_text().replace("a.figures/", "figures/")
        for each in ("md", "json", "jsonl")
    )
    reply = post(reader, content).json()
    assert reply["markdown"] == text and text.endswith("# Scanned\n\nWords\n\n")
    ((name, figure),) = reply["figures"].items()
    assert base64.b64decode(figure) == Path(f"a.{name}").read_bytes()
    assert post(reader, content, format="json").json()["blocks"] == json.loads(blocks)["blocks"]
    pieces = post(reader, content, format="chunks").json()["chunks"]
    assert [each | {"file": "a.pdf"} for each in pieces] == list(
        map(json.loads, chunks.splitlines())
    )

    stream = post(reader, content, format="chunks", stream="true", page_images="true").text
    *pages, last, end = (each.removeprefix("data: ") for each in stream.strip().split("\n\n"))
    pages = list(map(json.loads, pages))
    assert "".join(each["markdown"] for each in pages) == text
    assert all(each["pages"][0]["image"].startswith("data:image/jpeg") for each in pages)
    assert (json.loads(last)["chunks"], end) == (pieces, "[DONE]")
    reader.client.wait_until_idle()


def test_a_client_that_leaves_ends_the_models_work(reader):
    reader.backend.say("a", HANG)
    form = httpx2.Request("POST", reader.client.url, files={"file": coloured_pdf(1)})
    with closing(HTTPConnection(reader.client.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/convert", form.read(), form.headers)
        assert reader.backend.submitted.wait(60)
    assert reader.backend.generations[0].closed.wait(10)
    reader.client.wait_until_idle()


def test_a_failed_page_falls_back_and_a_full_server_is_waited_for(reader, monkeypatch):
    def rejections():
        return reader.client.metric("dynamo_frontend_model_rejection_total")

    reader.backend.say(RequestError("The step failed.", 500))
    reply = post(reader, report_pdf(SCAN), ocr="always", pages="2,4").json()
    assert [(each["fallback"], each["error"]) for each in reply["pages"]] == [
        ("The step failed.", None),
        (None, "The step failed."),
    ]
    assert NOON in reply["markdown"] and "<!-- from its text layer: The step" in reply["markdown"]
    reader.backend.say("At last")
    reader.backend.refusal, before = RequestError("Full.", 429), rejections()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(post, reader, coloured_pdf(2), cache_salt="mine")
        wait_until(lambda: rejections() > before + 2, 60)
        reader.backend.refusal = None
    assert waiting.result().json()["markdown"].count("At last") == 2
    assert all("mine" in each.prompt.salt for each in reader.backend.generations)
    monkeypatch.setitem(served._PATIENCE, 429, 0.2)
    reader.backend.refusal = RequestError("Full.", 429)
    assert post(reader, coloured_pdf(2)).status_code == 429
    reader.client.wait_until_idle()


def test_pages_wait_for_a_keys_tokens(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(served._PATIENCE, 429, 0.2)
    monkeypatch.setattr(served, "_PAGES_AT_ONCE", 1)
    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: k, tenant: t, tokens_per_minute: 9}]")
    with scripted_server(checkpoint("lighton_ocr"), api_keys=keys) as server:
        reply = post(server, coloured_pdf(3), {"X-Api-Key": "k"})
        assert "tokens per minute" in reply.text and len(server.backend.generations) == 1


def test_any_server_converts_what_needs_no_model_and_names_what_it_cannot(text_model):
    assert NOON in post(text_model, report_pdf()).json()["markdown"]
    assert post(text_model, slides("A", "B"), pages="2").json()["markdown"].endswith("## B\n\n")
    stored = text_model.client.openai.files.create(file=word_file(), purpose="user_data")
    url = f"{text_model.client.url}/v1/convert"
    reply = httpx2.post(url, files={"file_id": (None, stored.id)}, timeout=60, trust_env=False)
    assert "# Results" in reply.json()["markdown"]
    part = {"type": "file", "file": {"file_id": stored.id}}
    assert "# Results" in text_model.prompt_text(user([part]))
    for content, fields, status, cause in (
        (report_pdf(SCAN), {}, 400, "Page 4 needs a model"),
        (report_pdf(), {"pages": "9"}, 400, "no page 9"),
        (report_pdf(), {"format": "xml"}, 400, "format"),
        (report_pdf(), {"model": "other"}, 404, "does not exist"),
        (b"plain words", {}, 400, "not a readable"),
    ):
        reply = post(text_model, content, stream="true", **fields)
        assert reply.status_code == status and cause in reply.json()["error"]["message"]


def test_a_pdfs_text_goes_with_its_pages_if_there_is_room(viewer):
    messages = user([file_part(report_pdf(SCAN)), text_part("When?")])
    whole = viewer.prompt_for(messages)
    text = viewer.backend.tokenizer.decode(whole.token_ids)
    assert len(whole.items) == 4 and "<!-- page 2 -->\n" in text and "page 4" not in text
    assert text.index(NOON) < text.index("When?")
    bare = viewer.prompt_for(messages, media_io_kwargs={"document": {"text": False}})
    assert NOON not in viewer.backend.tokenizer.decode(bare.token_ids)
    room = viewer.backend.max_seq_len - whole.length
    assert viewer.prompt_for(messages, max_tokens=room).length == whole.length
    assert viewer.prompt_for(messages, max_tokens=room + 1).length == bare.length


def test_an_ocr_model_gets_only_the_pages(reader):
    reader.backend.say("ok")
    choice = {"document": {"pages": "2", "dpi": 20}}
    assert NOON not in reader.prompt_text(user([file_part(report_pdf())]), media_io_kwargs=choice)


def test_a_text_model_gets_the_text_alone_in_every_api(text_model):
    client, content = text_model.client, report_pdf(SCAN)
    text = text_model.prompt_text(user([file_part(content), file_part(word_file())]))
    assert NOON in text and "<!-- page 4 -->\n[No readable text]" in text and "# Results" in text
    source = {"type": "base64", "data": base64.b64encode(content).decode()}
    source["media_type"] = "application/pdf"
    asked = user([{"type": "document", "source": source}])
    for path, body in (
        (
            "/v1/responses",
            {"input": user([{"type": "input_file", "file_data": data_url(content)}])},
        ),
        ("/v1/messages", {"messages": asked, "max_tokens": 9}),
    ):
        assert client.raw(path, body).status == 200
        prompt = text_model.backend.generations[-1].prompt
        assert NOON in text_model.backend.tokenizer.decode(prompt.token_ids)
    for content, cause in (
        (coloured_pdf(1), "no text that can be trusted"),
        (word_file("long " * 20_000), "maximum context length"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat(user([file_part(content)]))


def test_a_documents_text_cannot_be_a_control_token(viewer):
    tokenizer = viewer.backend.tokenizer
    markup = f"Then {tokenizer.eos_token} and <image> were seen in the town."

    def controls(*contents):
        ids = viewer.prompt_for(user(list(map(file_part, contents)))).token_ids.tolist()
        return [each for each in ids if each in tokenizer.added_tokens_decoder]

    plain = controls(report_pdf(), word_file())
    assert controls(report_pdf(Waste=markup), word_file(markup)) == plain
    assert markup in tokenizer.decode(viewer.backend.generations[-1].prompt.token_ids)


def test_a_web_page_in_an_image_part_is_still_a_mistake(viewer):
    page = b"<html><p>Please log in</p></html>"
    assert "Please log in" in viewer.prompt_text(user([file_part(page)]))
    with pytest.raises(openai.BadRequestError, match="looks like a web page"):
        viewer.client.chat(user([{"type": "image_url", "image_url": {"url": data_url(page)}}]))
