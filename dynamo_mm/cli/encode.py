"""`dynamo-mm encode`: write the embeddings of images, videos or audio to a file for a server."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dynamo_mm.cli.flags import add_flags, argument_type, read_flags
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.values import json_object
from dynamo_mm.errors import RequestError, StartupError

if TYPE_CHECKING:
    import numpy as np
    import torch

    from dynamo_mm.media.parts import Kind, PreparedMedia
    from dynamo_mm.models.interface import Tower
    from dynamo_mm.models.registry import Model

_AS_FOR_SERVE = [FLAGS[name] for name in ("model", "revision", "mmproj", "dtype", "image_budget")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, options = parser.add_argument, argument_type(json_object)
    add("media", nargs="+", metavar="MEDIA", help="image, video or audio files, or public links")
    add("-o", "--output", required=True, type=Path, metavar="FILE.safetensors")
    add_flags(parser, _AS_FOR_SERVE)
    add("--detail", choices=("auto", "low", "high"), default="auto", help="as in an image_url part")
    add("--video", action="store_true", help="take GIFs as videos, not as their first frame")
    add("--mm-processor-kwargs", type=options, metavar="JSON", help="as in a request")
    add("--media-io-kwargs", type=options, metavar="JSON", help="as in a request")


def run(args: argparse.Namespace) -> int:
    vars(args).update({s.name: s.default for s in _AS_FOR_SERVE} | read_flags(args, _AS_FOR_SERVE))
    if args.output.suffix != ".safetensors":
        raise StartupError(f"the output's name must end in .safetensors: {args.output}")
    if not args.output.parent.is_dir():
        raise StartupError(f"the output's folder does not exist: {args.output.parent}")

    import asyncio

    import torch

    from dynamo_mm.kernels import default_dtype, select_kernels
    from dynamo_mm.media.embeddings import serialize
    from dynamo_mm.models.download import fetch_model
    from dynamo_mm.models.registry import open_model
    from dynamo_mm.protocol.request import TileData

    model = open_model(fetch_model(args.model, args.revision, args.mmproj))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    items = asyncio.run(_prepare(args, model, on_gpu=device.type == "cuda"))
    dtype = default_dtype(device) if args.dtype == "auto" else getattr(torch, args.dtype)
    with torch.inference_mode():
        tower = model.load_tower(select_kernels(device, dtype))
        tiles = [tile for item in items for tile in item.data if isinstance(tile, TileData)]
        pixels = {tile.key: tile.pixels for tile in tiles if tile.pixels is not None}
        rows = {key: _encode(tower, tile) for key, tile in pixels.items()}
        encoded = [(i.layout, torch.cat([rows[tile.key] for tile in i.tiles])) for i in items]
    _write(args.output, serialize(encoded, model.identity))
    total = sum(len(tensor) for _, tensor in encoded)
    print(f"Wrote {total} embedding rows of {len(items)} item(s) to {args.output}")
    return 0


async def _prepare(args: argparse.Namespace, model: Model, *, on_gpu: bool) -> list[PreparedMedia]:
    """An item for each file or page. An image part's content tells a picture from a clip."""
    from dynamo_mm.media.offline import own_pipeline
    from dynamo_mm.media.parts import MediaOptions, MediaPart

    adapter = model.load_adapter(model.load_tokenizer())
    if adapter is None:
        raise StartupError(f"{args.model} takes no media in a chat, so there is nothing to encode")
    kind: Kind = "video_url" if args.video else "image_url"
    if set(adapter.markers) == {"audio"}:  # of a video, it takes the sound
        kind = "audio_url"
    options, items = MediaOptions(args.mm_processor_kwargs, args.media_io_kwargs), []
    async with own_pipeline(model, adapter, args.image_budget, on_gpu=on_gpu) as media:
        for name in args.media:
            part = MediaPart(kind, _source(name), detail=args.detail, param=name)
            try:
                # What fits the context depends on the pruning rate of the request that sends it.
                (found,) = await media.prepare([part], options, sys.maxsize)
                for item in found:
                    tiles = tuple(await item.loaded())
                    if tiles[0].pixels is None:
                        raise RequestError("The file is not an image, a video or audio.")
                    items.append(replace(item, data=tiles))
            except RequestError as error:
                raise RequestError(f"{name}: {error}", error.status) from error
    return items


def _source(name: str) -> str:
    return name if "://" in name else str(Path(name).absolute())


def _encode(tower: Tower, tile: np.ndarray) -> torch.Tensor:
    steps = tower([tile])
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            return finished.value[0].cpu()


def _write(path: Path, content: bytes) -> None:
    """A server that reads the file meanwhile sees the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise StartupError(f"cannot write {path}: {error.strerror}") from error
