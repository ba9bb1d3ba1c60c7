"""The weights of a GGUF model, under their names in transformers."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Weight
from dynamo_mm.kernels.ggml import BLOCK_TYPES, block_weight
from dynamo_mm.models.config import Json
from dynamo_mm.models.loading.checkpoint import Cut, TensorSource, part_of, samples, whole_shape
from dynamo_mm.models.sources.file_tensor import FLOATS, FileTensor, Swap
from dynamo_mm.models.sources.folder import read_manifest, stamps_of


class GgufTensors(TensorSource):
    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self._folder, self._path = folder, next(iter(manifest["files"]))
        self._places: dict[str, list[Json]] = manifest["tensors"]
        now = stamps_of(filter(Path.exists, map(Path, manifest["files"])))
        # Only size and time of modification, or a chmod would keep a worker from restarting.
        if any(now.get(path, [])[:2] != stamp[:2] for path, stamp in manifest["files"].items()):
            raise StartupError(f"{self._path} has changed since the server started")
        types = {part["type"] for parts in self._places.values() for part in parts}
        widened = ", ".join(sorted(types - {*FLOATS, *BLOCK_TYPES}))
        self.is_widened = bool(widened)
        notes = [f"GGUF {manifest['file_type']}".strip(), *manifest["notes"]]
        self.note = "; ".join(notes + [f"{widened} widened to floats"] * self.is_widened)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name not in self:
            return None
        first, *rest = (part.shape for part in self._parts(name))
        return (sum(shape[0] for shape in (first, *rest)), *first[1:]) if rest else first

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        parts = self._checked(name, whole_shape(out, cut))
        if out.is_meta:
            return
        if not out.ndim:
            out.fill_(parts[0].floats().item())
            return
        wanted, first, done = cut.part if cut and not cut.axis else range(len(out)), 0, 0
        for part in parts:
            own = range(part.shape[0])[max(0, wanted.start - first) : max(0, wanted.stop - first)]
            for values in map(torch.from_numpy, part.slices(own)):
                out[done : done + len(values)] = part_of(values, cut if cut and cut.axis else None)
                done += len(values)
            first += part.shape[0]

    def packed(self, layer: str, outputs: int, inputs: int, *, dry: bool) -> Weight | None:
        parts = self._checked(f"{layer}.weight", (outputs, inputs))
        if parts[0].type not in BLOCK_TYPES or any(part.type != parts[0].type for part in parts):
            return None
        columns, size = parts[0].columns, sum(part.size for part in parts)
        if dry:
            blocks = torch.empty(outputs, size // outputs, dtype=torch.uint8, device="meta")
        else:
            first, *rest = (torch.from_numpy(part.blocks()) for part in parts)
            blocks = torch.cat([first, *rest]) if rest else first
        order = torch.from_numpy(columns.places(inputs).argsort()) if columns else None
        return replace(block_weight(blocks, parts[0].type), order=order)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name in sorted(self._places):
            for part in self._parts(name):
                digest.update(f"{name} {part.type} {part.shape}".encode())
                digest.update(samples(Path(part.path), part.offset, part.offset + part.size))
        return digest.digest()

    def _checked(self, name: str, shape: tuple[int, ...]) -> list[FileTensor]:
        if name not in self:
            raise StartupError(f"{self._path} has no tensor for {name}")
        if self.shape(name) != shape:
            raise StartupError(
                f"{name} in {self._path} has shape {self.shape(name)}, but its keys need {shape}"
            )
        return self._parts(name)

    def _parts(self, name: str) -> list[FileTensor]:
        return [
            replace(
                part,
                path=str(self._folder / part.path),
                shape=tuple(part.shape),
                rows=part.rows and Swap(*part.rows),
                columns=part.columns and Swap(*part.columns),
            )
            for part in (FileTensor(**place) for place in self._places[name])
        ]
