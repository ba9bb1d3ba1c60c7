import base64
import gzip
import os
import textwrap
from unittest import mock
from urllib.parse import quote, quote_from_bytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from dynamo_mm.errors import StartupError
from dynamo_mm.media import blob, data_url, fetch
from dynamo_mm.media.addresses import is_listed_host, is_public_address
from tests.media.harness import part, video
from tests.support.media import MediaServer, clip_bytes, clip_frames, image_bytes, picture

PNG = image_bytes()
PADDED = PNG + b"\0" * ((1 - len(PNG)) % 3)  # its base64 ends in "=="
BASE64 = base64.b64encode(PADDED).decode()
DATA_URLS = {
    "charset": f"data:image/png;charset=utf-8;base64,{BASE64}",
    "no type": f"data:;base64,{BASE64}",
    "comma in type": f"data:video/webm;codecs=vp8,opus;base64,{BASE64}",
    "case and spaces": f" DATA:image/PNG; BASE64, {BASE64}\n",
    "wrapped": "data:image/png;base64," + "\r\n".join(textwrap.wrap(BASE64, 76)),
    "no padding": f"data:image/png;base64,{BASE64.rstrip('=')}",
    "url-safe": f"data:image/png;base64,{base64.urlsafe_b64encode(PADDED).decode()}",
    "escaped": f"data:image/png;base64,{quote(BASE64, safe='')}",
    "not base64": f"data:image/png,{quote_from_bytes(PNG)}",
    "no marker": f"data:image/png,{BASE64}",
}


@pytest.mark.parametrize("form", DATA_URLS)
def test_data_urls_as_people_write_them_equal_the_clean_one(client, form):
    assert client.identifier(DATA_URLS[form]) == client.identifier(PNG)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64,", "empty"),
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png;base64,é\ud800AA", "not valid base64"),
        (f"data:image/png;base64,b'{BASE64}'", "not valid base64"),
        (f"data:image/png;base64,{BASE64}{BASE64}", "not valid base64"),
        (BASE64, "must be a data: URL"),
        ("ftp://localhost/a.png", "must be a data: URL"),
        ("", "neither media nor a uuid"),
    ],
    ids=range(9),
)
def test_a_bad_source_is_refused_with_its_cause(client, url, cause):
    client.refusal(url, match=cause)


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(min_size=1, max_size=60), st.integers(3, 20), st.integers(1, 9), st.booleans())
def test_pieces_may_end_anywhere(content, piece, line, escape):
    text = "\n".join(textwrap.wrap(base64.b64encode(content).decode(), line))
    urls = ["data:;base64," + (quote(text, safe="") if escape else text)]
    urls.append("data:," + "".join(f"%{byte:02x}" for byte in content))
    with mock.patch.object(data_url, "_PIECE", piece):
        assert [data_url.read_data_url(url, 1).open().read() for url in urls] == [content] * 2


def test_a_file_kept_on_disk_equals_one_in_memory(start, monkeypatch):
    parts = [image_bytes(format=format) for format in ("PNG", "TIFF", "WEBP", "HEIF", "AVIF")]
    parts.append(video(clip_bytes(clip_frames(20))))
    wanted = [item.identifier for item in start().items(*parts)]
    monkeypatch.setattr(blob, "_MEMORY_BYTES", 10)
    assert [item.identifier for item in start().items(*parts)] == wanted


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "media" / "trip").mkdir(parents=True)
    (tmp_path / "media" / "trip" / "é #1.png").write_bytes(PNG)
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private" / "secret.png").write_bytes(PNG)
    return tmp_path / "media"


def test_local_files_are_off_by_default(client, folder):
    client.refusal((folder / "trip" / "é #1.png").as_uri(), match="--allowed-local-media-path")


def test_a_local_file_is_named_by_url_or_path(start, folder):
    client, path = start(allowed_local_media_path=folder), folder / "trip" / "é #1.png"
    (folder / "link.png").symlink_to(path)
    names = [path.as_uri(), f"file://{path}", str(path), "trip/é #1.png", "link.png"]
    assert {item.identifier for item in client.items(*names, PNG)} == {client.identifier(PNG)}


def test_nothing_leads_out_of_the_allowed_folder(start, folder):
    client, private = start(allowed_local_media_path=folder), folder.parent / "media-private"
    (folder / "file.png").symlink_to(private / "secret.png")
    (folder / "door").symlink_to(private)
    escapes = ["file.png", "door/secret.png", "../media-private/secret.png", "../missing.png"]
    escapes += [str(private / "secret.png"), f"{folder.as_uri()}/%2e%2e/media-private/secret.png"]
    for name in escapes:
        client.refusal(name, match="outside the folder")


def test_only_regular_files_are_read(start, folder):
    client = start(allowed_local_media_path=folder)
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to(folder / "loop")
    for name in ("pipe", "trip", "."):
        client.refusal(name, match="not a regular file")
    for name in ("missing.png", "loop"):
        client.refusal(name, match="cannot be opened")
    client.refusal("a\0b", match="not valid")


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses_pass_the_rule(address):
    assert is_public_address(address)


def test_other_addresses_fail_the_rule():
    addresses = """0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254
        172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
        :: ::1 ::7f00:1 ::ffff:127.0.0.1 ::ffff:169.254.169.254 64:ff9b::a00:1 64:ff9b:1::1
        2001::1 2002:7f00:1:: fc00::1 fd00:ec2::254 fe80::1%eth0 fec0::1 ff02::1"""
    assert [address for address in addresses.split() if is_public_address(address)] == []


@pytest.mark.parametrize(
    ("link", "listed"),
    [
        ("https://CDN.example.com./a", True),
        ("http://cdn.example.com:81/a", True),
        ("https://store.example/a", True),
        ("http://[::1]:8/a", True),
        ("http://store.example/a", False),
        ("https://x.cdn.example.com/a", False),
        ("https://cdn.example.com.other.example/a", False),
        ("https://cdn.example.com@other.example/a", False),
    ],
)
def test_a_listed_host_matches_exactly(link, listed):
    assert is_listed_host(URL(link), ["cdn.Example.com", "store.example:443", "[::1]"]) == listed


def test_a_private_address_is_never_connected_to(client, server):
    link = server.serve("/a.png", PNG)
    for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
        client.refusal(link.replace("127.0.0.1", host), match="private address")
    client.refusal(link.replace("127.0.0.1", "2130706433"), match="not a valid URL")
    assert server.connections == 0


def test_the_address_rule_holds_on_a_redirect(client, server, monkeypatch):
    verdicts = iter([True])  # the first connection stands in for a public host
    monkeypatch.setattr(fetch, "is_public_address", lambda _: next(verdicts, False))
    with MediaServer() as inner:
        client.refusal(server.redirect("/a", inner.serve("/b", PNG)), match="private address")
        assert (server.connections, inner.connections) == (1, 0)


def test_redirects_stay_among_the_listed_hosts(start, server):
    client = start(allowed_media_domains=(server.host,))
    server.serve("/a.png", PNG)
    assert client.identifier(server.redirect("/moved", "a.png")) == client.identifier(PNG)
    with MediaServer() as other:
        link = other.serve("/a.png", PNG)
        client.refusal(link, match="--allowed-media-domains")
        client.refusal(server.redirect("/out", link), match="--allowed-media-domains")
        assert other.connections == 0
    client.refusal(server.redirect("/file", "file:///a.png"), match="other than an http")
    client.refusal(server.redirect("/loop", "/loop"), match="more than 5 times")


def test_a_link_is_fetched_once_per_request(start, server):
    link = server.serve("/a.png?sig=a%2Fb%3D%7E", PNG, once=True)
    items = start(allowed_media_domains=("127.0.0.1",)).items(link, part(link, detail="low"))
    assert [len(item.tiles) for item in items] == [5, 1]
    assert server.requests == {"/a.png?sig=a%2Fb%3D%7E": 1}


def test_a_link_whose_bytes_change_gives_the_new_picture(start, server):
    client = start(allowed_media_domains=(server.host,))
    for content in (PNG, image_bytes(picture(seed=1))):
        assert client.identifier(server.serve("/a", content)) == start().identifier(content)


def test_failed_downloads_name_their_cause(start, server):
    client = start(allowed_media_domains=(server.host,), media_fetch_timeout=1)
    client.refusal(f"http://{server.host}/missing", match="status 404")
    client.refusal(server.serve("/cut", PNG, headers={"Content-Length": 10**5}), match="cut short")
    client.refusal(f"https://{server.host}/", match="TLS")
    client.refusal("http://[/", match="not a valid URL")
    client.refusal(server.endless("/slow", pause=0.02), match="--media-fetch-timeout")


def test_the_size_limit_holds_for_every_source(start, server, folder):
    limits = {"allowed_media_domains": (server.host,), "allowed_local_media_path": folder}
    client = start(max_file_size_mb=len(PNG) / 2**20, **limits)
    client.items(PNG, server.serve("/fits", PNG), "trip/é #1.png")
    (folder / "over.png").write_bytes(PNG + b"\0")
    packed = gzip.compress(bytes(10**6))
    for source in (
        PNG + b"\0",
        "over.png",
        server.serve("/over", PNG + b"\0"),
        server.serve("/packed", packed, headers={"Content-Encoding": "gzip"}),
        server.endless("/endless", bytes(1000)),
    ):
        client.refusal(source, match="--max-file-size-mb", status=413)


def test_bad_source_settings_stop_the_start(start, tmp_path):
    with pytest.raises(StartupError, match="not a folder"):
        start(allowed_local_media_path=tmp_path / "missing")
    with pytest.raises(StartupError, match="not a host"):
        start(allowed_media_domains=("https://example.com/",))
