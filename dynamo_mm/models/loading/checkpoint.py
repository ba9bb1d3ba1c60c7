"""Where tensors come from: a checkpoint's safetensors files, or a random generator."""

import hashlib
import json
import math
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Weight
from dynamo_mm.models.loading.files import weight_files

# Versions of transformers nest the same tensors differently. Without these, names agree.
_WRAPPERS = re.compile(
    r"^((model|language_model|text_model)\.)+|(?<=^vision_tower\.)vision_model\."
)
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
}
_SAMPLE_BYTES = 512


@dataclass(frozen=True)
class Cut:
    """A part of a stored tensor."""

    axis: int
    part: range
    whole: int  # the stored length of that axis


def short_name(name: str) -> str:
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))


def whole_shape(out: torch.Tensor, cut: Cut | None) -> tuple[int, ...]:
    return tuple(cut.whole if cut and axis == cut.axis else n for axis, n in enumerate(out.shape))


def part_of(whole: torch.Tensor, cut: Cut | None) -> torch.Tensor:
    return whole.narrow(cut.axis, cut.part.start, len(cut.part)) if cut else whole


def samples(path: Path, start: int, end: int) -> bytes:
    """From the middle and the end of a tensor's bytes."""
    size = min(_SAMPLE_BYTES, end - start)
    with path.open("rb", buffering=0) as file:
        offsets = (start + end - size) // 2, end - size
        return b"".join(os.pread(file.fileno(), size, offset) for offset in offsets)


class TensorSource(ABC):
    note = ""  # for the start-up line
    is_widened = False  # some of its floats were rounded once already

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether an optional tensor is there."""

    @abstractmethod
    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        """Fill `out`, converting as needed. On the meta device, only check that it could."""

    @abstractmethod
    def digest(self) -> bytes:
        """A quick hash of the tensors."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Of a tensor that checkpoints lay out in several ways, if it is there."""
        return None

    def packed(self, layer: str, outputs: int, inputs: int, *, dry: bool) -> Weight | None:
        """A layer's whole matrix, unless it is stored in floats. `dry` is as the meta device."""
        return None


class RandomTensors(TensorSource):
    """The same values in every process, scaled so that activations stay finite."""

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        if out.is_meta:
            return
        if out.ndim == 1:
            out.fill_(name.endswith(("weight", "scale", "scalar")))
            return
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
        shape = whole_shape(out, cut)
        bound = math.prod(shape[1:]) ** -0.5
        generator = torch.Generator(out.device).manual_seed(seed)
        # Drawn in float32, so that every dtype gets the same model.
        values = out.new_empty(shape, dtype=torch.float32)
        out.copy_(part_of(values.uniform_(-bound, bound, generator=generator), cut))

    def digest(self) -> bytes:
        return b"random"


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Checkpoint(TensorSource):
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tensors: dict[str, Stored] = {}
        self._parts: dict[str, set[str]] = {}
        if not any(directory.glob("*.safetensors*")):
            raise StartupError(
                f"{directory} has no weights in safetensors files, such as model.safetensors"
            )
        try:
            for path in weight_files(directory):
                self._index(path)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise StartupError(
                f"cannot read the safetensors weights in {directory}: {error}"
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self._tensors else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self._tensors.items()}

    def parts(self, layer: str) -> set[str]:
        """The last parts of the names of a layer's tensors."""
        return self._parts.get(layer, set())

    def describe(self, name: str) -> Stored:
        if name in self._tensors:
            return self._tensors[name]
        others = ", ".join(sorted(self.parts(name.rpartition(".")[0])))
        hint = f" (that layer has {others})" if others else ""
        raise StartupError(f"the weights in {self._directory} have no tensor {name}{hint}")

    def load(self, name: str, index: int | None = None) -> torch.Tensor:
        """As it is stored, in memory of its own. `index` chooses along the first axis."""
        stored = self.describe(name)
        if index is not None:
            size = (stored.end - stored.start) // stored.shape[0]
            start = stored.start + index * size
            stored = replace(stored, shape=stored.shape[1:], start=start, end=start + size)
        if stored.dtype not in _DTYPES:
            raise StartupError(f"{stored.name} is {stored.dtype}: not supported")
        # By its offset: the library would parse the header again for each of a layer's tensors.
        data = torch.empty(stored.end - stored.start, dtype=torch.uint8)
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            if file.readinto(data.numpy().data) != len(data):
                raise StartupError(f"{stored.path} ends within {stored.name}")
        return data.view(_DTYPES[stored.dtype]).view(stored.shape)

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        stored = self.describe(name)
        if stored.dtype not in FLOAT_TYPES:
            raise StartupError(
                f"{stored.name} is quantized ({stored.dtype}) in a way that is not supported, "
                "or that the quantization_config in config.json does not describe"
            )
        if stored.shape != (shape := whole_shape(out, cut)):
            raise StartupError(
                f"{stored.name} has shape {stored.shape}, but config.json needs {shape}"
            )
        if not out.is_meta:
            # A mapping per tensor, so that the pages read so far do not stay resident.
            with safe_open(stored.path, "pt") as file:
                out.copy_(part_of(file.get_tensor(stored.name), cut))

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name, stored in sorted(self._tensors.items()):
            digest.update(f"{name} {stored.dtype} {stored.shape}".encode())
            digest.update(samples(stored.path, stored.start, stored.end))
        return digest.digest()

    def _index(self, path: Path) -> None:
        # The library vets the header and the file's length, but does not give out offsets.
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in checked.offset_keys():
                entry = header[name]
                start, end = (file.tell() + offset for offset in entry["data_offsets"])
                short = short_name(name)
                shape = tuple(entry["shape"])
                self._tensors[short] = Stored(path, name, entry["dtype"], shape, start, end)
                layer, _, part = short.rpartition(".")
                self._parts.setdefault(layer, set()).add(part)
