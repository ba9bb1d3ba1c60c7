"""Reading a multipart form that holds one file, which never has to fit in memory."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import Upload, body_stopped, check_body_size
from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob, BlobWriter
from dynamo_mm.serving.body import validate

_FILE = "file"
_MOST_FIELDS = 64
_MOST_FIELD_BYTES = 256 * 1024


async def read_form(
    request: web.Request, keep: Callable[[str, AsyncIterator[bytes]], Awaitable[Any]]
) -> dict[str, Any]:
    """`keep` gets the file's name and pieces. Fields named like `name[]` come as lists."""
    if request.content_type != "multipart/form-data":
        raise RequestError("The body must be multipart/form-data, as `curl -F file=@NAME` sends.")
    upload = Upload(request)
    fields: dict[str, Any] = {}
    try:
        async for name, part in _parts(request, upload):
            if name.removesuffix("[]") in fields and not name.endswith("[]"):
                raise RequestError(f"{name} is given twice.", param=name)
            chunks = _chunks(request, upload, part)
            if name == _FILE:
                fields[name] = await keep(part.filename or "", chunks)
            elif name.endswith("[]"):
                values = fields.get(name[:-2], [])
                values = values if isinstance(values, list) else [values]
                fields[name[:-2]] = [*values, await _text(chunks, name)]
            else:
                fields[name] = await _text(chunks, name)
    except TimeoutError:
        raise body_stopped() from None
    # aiohttp's parser has no error class of its own.
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise RequestError("The multipart body is damaged or cut short.") from None
    if not fields.keys() & {_FILE, "file_id"}:
        raise RequestError("The form has no file.", param=_FILE)
    return fields


async def load_file_form(request: web.Request, kind: Any, max_file_size_mb: float) -> Any:
    """A body whose `file` is a blob, of the form's own file or of the one that `file_id` names."""

    async def keep(_name: str, pieces: AsyncIterator[bytes]) -> Blob:
        writer = BlobWriter(max_file_size_mb)
        async for piece in pieces:
            writer.write(piece)
        return writer.finish()

    body = validate(kind, await read_form(request, keep))
    if (body.file is None) != bool(body.file_id):
        raise RequestError("Give either file or file_id.", param=_FILE)
    uploads = request.app[SITE].catalog.media.uploads
    body.file = body.file or await uploads.read(body.file_id, max_file_size_mb)
    return body


async def _parts(request: web.Request, upload: Upload) -> AsyncIterator[tuple[str, BodyPartReader]]:
    reader = await request.multipart()
    for _ in range(_MOST_FIELDS + 1):
        async with upload.deadline():
            part = await reader.next()
        if part is None:
            return
        if not isinstance(part, BodyPartReader) or not part.name:
            raise RequestError("Each part of the form must have a name, and no parts of its own.")
        yield part.name[:80].encode(errors="replace").decode(), part
    raise RequestError(f"The form has over {_MOST_FIELDS} fields.")


async def _chunks(
    request: web.Request, upload: Upload, part: BodyPartReader
) -> AsyncIterator[bytes]:
    while not part.at_eof():
        async with upload.deadline():
            chunk = await part.read_chunk(_MOST_FIELD_BYTES)
        check_body_size(request, request.content.total_bytes)
        yield chunk


async def _text(chunks: AsyncIterator[bytes], name: str) -> str:
    content = b""
    async for chunk in chunks:
        content += chunk
        if len(content) > _MOST_FIELD_BYTES:
            raise RequestError(f"{name} is longer than {_MOST_FIELD_BYTES:,} bytes.", param=name)
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise RequestError(f"{name} is not UTF-8 text.", param=name) from None
