"""`/v1/files`, and `file_id` in requests."""

import os
import socket
import time

import openai
import pytest

from tests.api.client import picture
from tests.api.scripted import scripted_server
from tests.support.media import image_bytes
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
