"""Downloads of media links, under the address rule, a deadline and a size limit."""

import asyncio
import socket
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from dynamo_mm.config.frontend import MB, MediaPolicy
from dynamo_mm.errors import RequestError
from dynamo_mm.media.addresses import is_listed_host, is_public_address
from dynamo_mm.media.blob import Blob, BlobWriter

MAX_REDIRECTS = 5
MAX_LINK_LENGTH = 65536
_REDIRECTS = (301, 302, 303, 307, 308)
_URL_CHARACTERS = "%/?:@!$&'()*+,;=[]"
_HEADERS = {"User-Agent": "dynamo-mm", "Accept-Encoding": "identity"}


class _NotPublic(OSError):
    """An OSError, so that a host's other addresses are still tried."""


def _public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Sees the very address that is connected to, so a name cannot change after the check."""
    family, kind, protocol, _, address = address_info
    if not is_public_address(address[0]):
        raise _NotPublic
    return socket.socket(family, kind, protocol)


def is_link(source: str) -> bool:
    return source[:64].lstrip().lower().startswith(("http://", "https://"))


class Fetcher:
    def __init__(self, policy: MediaPolicy) -> None:
        self._policy = policy
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, link: str) -> Blob:
        if len(link) > MAX_LINK_LENGTH:
            raise RequestError(f"The link is longer than {MAX_LINK_LENGTH} characters.")
        seconds = self._policy.media_fetch_timeout
        try:
            async with asyncio.timeout(seconds):
                return await self._follow(_parse(link.strip()))
        except TimeoutError:
            cause = f"it took longer than {seconds:g} seconds (--media-fetch-timeout)"
        except (aiohttp.ClientError, ValueError) as error:
            cause = _cause(error)
        raise _refusal(cause)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _follow(self, url: URL) -> Blob:
        domains = self._policy.allowed_media_domains
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https"):
                raise _refusal("it redirects to something other than an http(s) link")
            if domains and not is_listed_host(url, domains):
                raise _refusal("it leads to a host that --allowed-media-domains does not name")
            async with self._open_session().get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._download(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise _refusal(f"its server answered with status {response.status}")
                url = url.join(_parse(response.headers["Location"]))
        raise _refusal(f"it redirects more than {MAX_REDIRECTS} times")

    async def _download(self, response: aiohttp.ClientResponse) -> Blob:
        writer = BlobWriter(self._policy.max_file_size_mb)
        writer.expect(response.content_length or 0)
        async for piece in response.content.iter_chunked(MB):
            await asyncio.to_thread(writer.write, piece)
        return await asyncio.to_thread(writer.finish)

    def _open_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            # Listed hosts may be private. A cap on connections would let slow links starve others.
            factory = None if self._policy.allowed_media_domains else _public_socket
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, socket_factory=factory),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers=_HEADERS,
                timeout=aiohttp.ClientTimeout(),
                read_bufsize=MB,
            )
        return self._session


def _parse(link: str) -> URL:
    """Escapes stay as they were written, since a signed link's signature covers them."""
    url, written = URL(link), URL(link, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=quote(written.raw_path, _URL_CHARACTERS),
        query_string=quote(written.raw_query_string, _URL_CHARACTERS),
        encoded=True,
    )


def _refusal(cause: str) -> RequestError:
    return RequestError(f"The link cannot be fetched: {cause}.")


def _cause(error: Exception) -> str:
    """aiohttp's own messages hold the addresses that were tried."""
    match error:
        case aiohttp.ClientSSLError():
            return "no trusted TLS connection could be made"
        case aiohttp.ClientConnectorDNSError():
            return "its host name is not known"
        case aiohttp.ClientConnectorError(os_error=_NotPublic()):
            return "it leads to a private address, and --allowed-media-domains does not name it"
        case aiohttp.ClientConnectorError():
            return "its server cannot be reached"
        case ValueError():
            return "it is not a valid URL"
    return "its server's answer was broken or cut short"
