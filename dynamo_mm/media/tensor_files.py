"""Reading a client's safetensors or `torch.save` file as plain dense tensors."""

import json
import pickletools
import zipfile
from dataclasses import dataclass, field

import safetensors.torch
import torch

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.signatures import is_torch_file

_MAX_INDEX_BYTES = 2**21  # of the header or the pickle, which only lists the tensors
_STORAGES = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Short", "Char", "Byte", "Bool")
# Weights-only loading allows more, such as sparse tensors and a bytearray of any size.
_PLAIN_GLOBALS = {
    "collections OrderedDict",
    "torch._utils _rebuild_parameter",
    "torch._utils _rebuild_tensor_v2",
    *(f"torch {kind}Storage" for kind in _STORAGES),
}
_NOT_PLAIN = "The embedding file must hold one dense tensor or a dict of them, and nothing else."


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, torch.Tensor]  # a bare tensor has the name ""
    metadata: dict[str, str] = field(default_factory=dict)
    lists: dict[str, list[object]] = field(default_factory=dict)  # that torch.save kept as such


def is_tensor_file(blob: Blob) -> bool:
    head = blob.head(9)
    index_bytes = int.from_bytes(head[:8], "little")
    return is_torch_file(blob) or (head[8:] == b"{" and index_bytes < _MAX_INDEX_BYTES)


def read_tensor_file(blob: Blob) -> TensorFile:
    """It takes memory in proportion to the blob's size, which the caller limits."""
    if not is_tensor_file(blob):
        raise RequestError("The embeddings are not a safetensors file or the output of torch.save.")
    try:
        return _read_torch(blob) if is_torch_file(blob) else _read_safetensors(blob)
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # the readers have many kinds, with internals in the message
        raise RequestError(
            "The file is not a readable safetensors or torch.save file. "
            "It is of another kind, damaged or cut short."
        ) from error


def _read_safetensors(blob: Blob) -> TensorFile:
    content = blob.open().read()
    tensors = safetensors.torch.load(content)
    # The library gives the metadata only of a file that has a path.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return TensorFile(tensors, header.get("__metadata__") or {})


def _read_torch(blob: Blob) -> TensorFile:
    with zipfile.ZipFile(blob.open()) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > blob.size:
            raise RequestError("The file is a compressed archive, which torch.save does not write.")
        for entry in archive.infolist():
            if entry.filename.lower().endswith(".pkl"):
                with archive.open(entry) as pickle:
                    _check_pickle(pickle.read(_MAX_INDEX_BYTES))
    loaded = torch.load(blob.open(), map_location="cpu", weights_only=True)
    named = loaded if isinstance(loaded, dict) else {"": loaded}
    tensors = {str(name): item for name, item in named.items() if isinstance(item, torch.Tensor)}
    if not tensors or any(tensor.layout != torch.strided for tensor in tensors.values()):
        raise RequestError(_NOT_PLAIN)
    lists = {str(name): item for name, item in named.items() if isinstance(item, list)}
    return TensorFile({name: tensor.detach() for name, tensor in tensors.items()}, lists=lists)


def _check_pickle(pickle: bytes) -> None:
    for operation, argument, _ in pickletools.genops(pickle):
        if "GLOBAL" in operation.name and argument not in _PLAIN_GLOBALS:
            raise RequestError(_NOT_PLAIN)
