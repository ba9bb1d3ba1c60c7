"""Where tensors come from: a checkpoint's safetensors files, or a random generator."""

import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import weight_files

# Versions of transformers nest the same tensors differently. Without these, names agree.
_WRAPPERS = re.compile(
    r"^((model|language_model|text_model)\.)+|(?<=^vision_tower\.)vision_model\."
)
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_SAMPLE_BYTES = 512


@dataclass(frozen=True)
class Cut:
    """A part of a stored tensor."""

    axis: int
    part: range
    whole: int  # the stored length of that axis


def _whole_shape(out: torch.Tensor, cut: Cut | None) -> tuple[int, ...]:
    return tuple(cut.whole if cut and axis == cut.axis else n for axis, n in enumerate(out.shape))


def _part(whole: torch.Tensor, cut: Cut | None) -> torch.Tensor:
    return whole.narrow(cut.axis, cut.part.start, len(cut.part)) if cut else whole


class TensorSource(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether an optional tensor is there."""

    @abstractmethod
    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        """Fill `out`, converting as needed. On the meta device, only check that it could."""

    @abstractmethod
    def digest(self) -> bytes:
        """A quick hash of the tensors."""


class RandomTensors(TensorSource):
    """The same values in every process, scaled so that activations stay finite."""

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        if out.is_meta:
            return
        if out.ndim == 1:
            out.fill_(name.endswith("weight"))
            return
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
        shape = _whole_shape(out, cut)
        bound = math.prod(shape[1:]) ** -0.5
        generator = torch.Generator(out.device).manual_seed(seed)
        # Drawn in float32, so that every dtype gets the same model.
        values = out.new_empty(shape, dtype=torch.float32)
        out.copy_(_part(values.uniform_(-bound, bound, generator=generator), cut))

    def digest(self) -> bytes:
        return b"random"


@dataclass(frozen=True)
class _Stored:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Checkpoint(TensorSource):
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tensors: dict[str, _Stored] = {}
        try:
            for path in weight_files(directory):
                self._index(path)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise StartupError(
                f"cannot read the safetensors weights in {directory}: {error}"
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        stored = self._tensors.get(name)
        if stored is None:
            raise StartupError(f"the weights in {self._directory} have no tensor {name}")
        if stored.dtype not in _FLOAT_TYPES:
            raise StartupError(f"{stored.name} is quantized ({stored.dtype}): not supported")
        if stored.shape != (shape := _whole_shape(out, cut)):
            raise StartupError(
                f"{stored.name} has shape {stored.shape}, but config.json needs {shape}"
            )
        if not out.is_meta:
            # A mapping per tensor, so that the pages read so far do not stay resident.
            with safe_open(stored.path, "pt") as file:
                out.copy_(_part(file.get_tensor(stored.name), cut))

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name, stored in sorted(self._tensors.items()):
            size = min(_SAMPLE_BYTES, stored.end - stored.start)
            digest.update(f"{name} {stored.dtype} {stored.shape}".encode())
            with stored.path.open("rb", buffering=0) as file:
                for offset in ((stored.start + stored.end - size) // 2, stored.end - size):
                    file.seek(offset)
                    digest.update(file.read(size))
        return digest.digest()

    def _index(self, path: Path) -> None:
        # The library vets the header and the file's length, but does not give out offsets.
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in checked.offset_keys():
                entry = header[name]
                start, end = (file.tell() + offset for offset in entry["data_offsets"])
                self._tensors[_WRAPPERS.sub("", _WRAPPERS.sub("", name))] = _Stored(
                    path, name, entry["dtype"], tuple(entry["shape"]), start, end
                )
