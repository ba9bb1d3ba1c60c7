"""`/v1/files`, and `file_id` in requests."""

import base64
import os
import socket
import time

import anthropic
import openai
import pytest

from tests.api.client import picture, user
from tests.api.scripted import scripted_server
from tests.support.media import clip_bytes, clip_frames, image_bytes
from tests.support.pdfs import coloured_pdf
from tests.support.waiting import wait_until

PICTURE = image_bytes(picture(1))


def tenant(server, name):
    return server.client.openai.with_options(default_headers={"X-Tenant-Id": name})


def upload(client, content, name="a", **more):
    return client.files.create(file=(name, content), **{"purpose": "user_data"} | more)


def test_a_file_comes_back_as_it_was_sent_and_only_to_its_tenant(scripted):
    own, other = tenant(scripted, "own"), tenant(scripted, "other")
    content, name = os.urandom(3 * 2**20 + 1), "東京; <b>.html"
    file = upload(own, content, name)
    assert (file.filename, file.bytes, file.expires_at) == (name, len(content), None)
    assert own.files.wait_for_processing(file.id) == file
    download = own.files.content(file.id)
    assert download.content == content
    assert download.response.headers["Content-Disposition"].startswith("attachment;")
    assert other.files.list().data == []
    for action in (other.files.retrieve, other.files.content, other.files.delete):
        with pytest.raises(openai.NotFoundError):
            action(file.id)
    assert own.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        own.files.content(file.id)


def test_a_list_is_paged_even_while_its_files_are_deleted(scripted):
    client = tenant(scripted, "paging")
    ids = [upload(client, b"x", purpose=("vision", "batch")[n % 2]).id for n in range(7)]
    assert [file.id for file in client.files.list(limit=2)] == ids[::-1]
    assert [file.id for file in client.files.list(limit=2, order="asc", purpose="batch")] == ids[
        1::2
    ]
    assert [client.files.delete(file.id).id for file in client.files.list(limit=3)] == ids[::-1]
    for wrong in ({"limit": 0}, {"order": "up"}, {"purpose": "fun"}, {"after": "é"}):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.files.list(**wrong)
        assert [refusal.value.param] == list(wrong)


def test_what_is_expired_refused_or_cut_off_leaves_the_disk(checkpoint, own_desks, tmp_path):
    settings = {"state_size_gb": 4 / 1024, "response_store_mb": 0}
    desks, megabyte = own_desks(tmp_path / "state", **settings), os.urandom(2**20)

    def held():
        return list((tmp_path / "state" / "files").iterdir())

    with scripted_server(checkpoint("llama"), desks=desks) as server:
        client = server.client.openai
        kept = upload(client, megabyte)
        brief = upload(client, megabyte[1:], expires_after={"anchor": "created_at", "seconds": 1})
        assert brief.expires_at == brief.created_at + 1
        with pytest.raises(openai.APIStatusError, match="store is full"):
            upload(client, megabyte * 5)
        with pytest.raises(openai.BadRequestError, match="purpose"):
            upload(client, megabyte[2:], purpose="fun")
        with pytest.raises(openai.BadRequestError, match="empty"):
            upload(client, b"")
        wait_until(lambda: len(held()) == 1)
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
            line.sendall(
                b"POST /v1/files HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9000000\r\n"
                b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
                b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + megabyte
            )
            wait_until(lambda: len(held()) == 2)
        wait_until(lambda: len(held()) == 1)
        assert time.time() >= brief.expires_at
        assert client.files.list().data == [kept]
        assert client.files.content(kept.id).content == megabyte


def chat(part):
    return "/v1/chat/completions", {"messages": user([part])}


def response(part):
    return "/v1/responses", {"input": user([part])}


def message(kind, file_id):
    block = {"type": kind, "source": {"type": "file", "file_id": file_id}}
    return "/v1/messages", {"messages": user([block]), "max_tokens": 4}


MEDIA = {"picture": PICTURE, "clip": clip_bytes(clip_frames(20)), "pdf": coloured_pdf(2)}
WAYS = [
    ("pdf", lambda i: chat({"type": "file", "file": {"file_id": i}})),
    ("picture", lambda i: chat({"type": "image_url", "image_url": {"url": i}})),
    ("clip", lambda i: chat({"type": "video_url", "video_url": {"file_id": i}})),
    ("picture", lambda i: response({"type": "input_image", "file_id": i})),
    ("clip", lambda i: response({"type": "input_video", "file_id": i})),
    ("pdf", lambda i: response({"type": "input_file", "file_id": i})),
    ("picture", lambda i: message("image", i)),
    ("pdf", lambda i: message("document", i)),
    ("picture", lambda i: ("/api/generate", {"prompt": "?", "images": [i], "stream": False})),
]


@pytest.mark.parametrize(("kind", "naming"), WAYS)
def test_a_file_id_stands_for_its_content_in_every_dialect(scripted, kind, naming):
    def items():
        return [item.identifier for item in scripted.backend.generations[-1].prompt.items]

    client, url = scripted.client, "data:;base64," + base64.b64encode(MEDIA[kind]).decode()
    client.chat(user([{"type": "file", "file": {"file_data": url}}]))
    expected, file = items(), upload(client.openai, MEDIA[kind])
    assert client.raw(*naming(file.id)).status == 200
    assert items() == expected != []
    assert client.raw(*naming(file.id), {"X-Tenant-Id": "other"}).status == 404
    client.openai.files.delete(file.id)
    assert client.raw(*naming(file.id)).status == 404


def test_anthropics_client_uploads_too(scripted):
    with anthropic.Anthropic(base_url=scripted.client.url, api_key="none") as client:
        file = client.beta.files.upload(file=("a.png", PICTURE, "image/png"))
        client.beta.messages.create(model="tiny", **message("image", file.id)[1])
    assert len(scripted.backend.generations[-1].prompt.items) == 1
