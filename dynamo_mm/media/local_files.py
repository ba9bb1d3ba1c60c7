"""Files under the one folder that the server may read from."""

import os
import stat
import weakref
from pathlib import Path
from urllib.parse import unquote, urlsplit

from dynamo_mm.config.frontend import MB, MediaPolicy
from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob, BlobWriter

_FLAG = "--allowed-local-media-path"
_MAX_PATH = 4096
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY


class LocalFile:
    """`source` is a file:// URL or a path. A relative path starts at the allowed folder."""

    def __init__(self, source: str, policy: MediaPolicy) -> None:
        self._descriptor = _open(source, policy)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise RequestError("The local path is not a regular file.")
        self.size = status.st_size
        self._writer = BlobWriter(policy.max_file_size_mb)
        self._writer.expect(self.size)

    def read(self) -> Blob:
        """With a copy, what is decoded is what was hashed, even if the file is rewritten."""
        while piece := os.read(self._descriptor, MB):
            self._writer.write(piece)
        return self._writer.finish()


def _open(source: str, policy: MediaPolicy) -> int:
    if policy.allowed_local_media_path is None or len(source) > _MAX_PATH:
        raise RequestError(
            "The media must be a data: URL, an http(s) link or, on a server that was started "
            f"with {_FLAG}, a local file."
        )
    root = Path(os.path.realpath(policy.allowed_local_media_path))
    try:
        path = Path(os.path.realpath(root / _path_of(source)))
        if not path.is_relative_to(root):
            raise RequestError(f"The file is outside the folder that {_FLAG} allows.")
        return _open_without_links(root, path.relative_to(root).parts or (".",))
    except ValueError:
        raise RequestError("The local file's path is not valid.") from None
    except OSError as error:
        raise RequestError(f"The local file cannot be opened: {error.strerror}.") from None


def _path_of(source: str) -> str:
    if source[:5].lower() != "file:":
        return source
    # People write f"file://{path}", so "#" and "?" are part of the name.
    url = urlsplit(source.replace("?", "%3F"), allow_fragments=False)
    if url.netloc not in ("", "localhost"):
        raise RequestError("A file URL needs an absolute path, as in file:///folder/photo.jpg.")
    return unquote(url.path)


def _open_without_links(root: Path, names: tuple[str, ...]) -> int:
    """A link that is put in place after the path was resolved cannot lead out of `root`."""
    folder = os.open(root, _FOLDER)
    try:
        for name in names[:-1]:
            folder, parent = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder), folder
            os.close(parent)
        # Without O_NONBLOCK, opening a named pipe waits for a writer.
        return os.open(names[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)
