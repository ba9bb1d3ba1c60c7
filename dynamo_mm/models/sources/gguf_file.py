"""The header of a GGUF file, with the tensors of all its parts."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json
from dynamo_mm.models.sources.file_tensor import FileTensor

_REQUIRED: Any = object()


class GgufFile:
    def __init__(self, parts: Sequence[Path]) -> None:
        self.path = parts[0]
        self.values, self.tensors = _read(self.path)
        for part in parts[1:]:
            self.tensors |= _read(part)[1]
        if len(self.tensors) != (count := self.get("split.tensors.count", len(self.tensors))):
            raise StartupError(
                f"{self.path} is part of a model of {count} tensors, of which {len(self.tensors)} "
                "were found: keep all parts in one folder, named as in model-00001-of-00003.gguf"
            )
        self.architecture: str = self.get("general.architecture")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.values.get(key, default)) is _REQUIRED:
            raise StartupError(f"{self.path} lacks the key {key}")
        return value

    def own(self, key: str, default: Any = _REQUIRED) -> Any:
        """A key under the architecture's name."""
        return self.get(f"{self.architecture}.{key}", default)

    def tensor(self, name: str) -> FileTensor:
        if name not in self.tensors:
            raise StartupError(f"{self.path} lacks the tensor {name}")
        return self.tensors[name]


def _read(path: Path) -> tuple[Json, dict[str, FileTensor]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartupError(f"{path} is not a GGUF file")
        reader = _QuickReader(path)
        if reader.byte_order != "I":
            raise StartupError(f"{path} is big-endian, which is not supported")
        values = {
            key: field.parts[-1] if field.types == [GGUFValueType.ARRAY] else field.contents()
            for key, field in reader.fields.items()
        }
    except (EOFError, struct.error):
        raise StartupError(
            f"{path} is cut short at {path.stat().st_size:,} bytes: download or copy it again"
        ) from None
    except (OSError, ValueError, LookupError, OverflowError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    return values, {
        each.name: FileTensor(
            str(path),
            each.data_offset,
            each.n_bytes,
            each.tensor_type.name,
            tuple(reversed(each.shape.tolist())),
        )
        for each in reader.tensors
    }


class _QuickReader(GGUFReader):
    """The library maps each item of an array apart: half a minute for a large vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
                items.append(str(data[start:at], "utf-8", "replace"))
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            items, at = numbers.tolist(), at + numbers.nbytes
        return at - orig_offs, [items], [0], [GGUFValueType.ARRAY]
