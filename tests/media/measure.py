"""The figures in docs/performance.md: `python -m tests.media.measure FOLDER [FILE...]`.

It makes the files that FOLDER lacks. If it has them all, each is timed in a fresh process.
"""

import asyncio
import io
import multiprocessing
import resource
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
import psutil
import uvloop
from PIL import ExifTags, Image

from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.config.frontend import MB, FrontendConfig, MediaPolicy
from dynamo_mm.media.parts import MediaOptions, MediaPart
from dynamo_mm.media.pipeline import MediaCommons, MediaPipeline
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.registry import open_model
from tests.support.media import clip_bytes, data_url, image_url, picture, video_url

MAX_DATA_URL_BYTES = 100 * MB


def textured(width, height):
    grain = np.random.default_rng(0).integers(0, 40, (128, 128, 3), dtype=np.uint8)
    grain = np.array(Image.fromarray(grain).resize((256, 256)))
    grain = np.tile(grain, (height // 256 + 1, width // 256 + 1, 1))[:height, :width]
    return np.array(picture(width, height)) // 4 * 3 + grain


def write_photo(width, height, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(textured(width, height)).save(path, quality=90, exif=exif)


def write_clip(seconds, group, path):
    """One group of 1080p H.264 frames at 30 per second and 8 Mbit/s, repeated."""
    scene = textured(1920 + 3 * group, 1080 + group)
    frames = [scene[n : n + 1080, 3 * n : 3 * n + 1920] for n in range(group)]
    options = {"preset": "veryfast", "b": "8M", "g": str(group), "sc_threshold": "0"}
    content = clip_bytes(frames, 30, codec="libx264", pixel_format="yuv420p", options=options)
    with av.open(path, "w") as output:
        stream = None
        for first in range(0, seconds * 30, group):
            with av.open(io.BytesIO(content)) as source:
                stream = stream or output.add_stream_from_template(source.streams.video[0])
                for packet in (packet for packet in source.demux() if packet.size):
                    shift = round(first / 30 / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    output.mux(packet)


FILES = {
    "512.jpg": partial(write_photo, 512, 512),
    "12mp.jpg": partial(write_photo, 4032, 3024),
    "200mp.jpg": partial(write_photo, 16320, 12240),
    "1min.mp4": partial(write_clip, 60, 60),
    "10min.mp4": partial(write_clip, 600, 60),
    "10min-long-groups.mp4": partial(write_clip, 600, 250),
}


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


async def measure(path, model, adapter):
    policy = MediaPolicy(allowed_local_media_path=path.parent)
    pipeline = MediaPipeline(
        FrontendConfig(DEFAULT_MODEL, media=policy), model, adapter, lambda: False, MediaCommons()
    )

    async def timed(kind, source, salt="", detail="auto"):
        start = time.perf_counter()
        part = MediaPart(kind, source, detail=detail)
        await pipeline.prepare([part], MediaOptions(salt=salt), 8192)
        return time.perf_counter() - start

    await timed("image_url", image_url())
    await timed("video_url", video_url())
    size, kind = path.stat().st_size, "video_url" if path.suffix == ".mp4" else "image_url"
    source = data_url(path.read_bytes()) if size < MAX_DATA_URL_BYTES else str(path)
    reset_peak_memory()
    before, stall = psutil.Process().memory_info().rss, 0.0
    first = asyncio.create_task(timed(kind, source))
    while not first.done():
        start = time.perf_counter()
        await asyncio.sleep(0.002)
        stall = max(stall, time.perf_counter() - start - 0.002)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    again = statistics.median([await timed(kind, source) for _ in range(99 if size < MB else 1)])
    print(
        f"{path.name}: {size / MB:.2f} MB, first {first.result():.3f} s, peak {peak / MB:.0f} MB, "
        f"longest stall {stall * 1000:.0f} ms, again {again * 1000:.2f} ms",
        flush=True,
    )
    if size < MB:
        low = statistics.median([await timed(kind, source, str(n), True) for n in range(99)])
        print(f"{path.name} at low detail, never seen before: {low * 1000:.2f} ms", flush=True)
    await pipeline.close()


def main(folder, *names):
    paths = [Path(folder, name).resolve() for name in names or FILES]
    if missing := [path for path in paths if not path.exists()]:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path in missing:
            FILES[path.name](path)
        return
    model = open_model(fetch_model(DEFAULT_MODEL))
    adapter = model.load_adapter(model.load_tokenizer())
    for path in paths:
        child = multiprocessing.get_context("fork").Process(
            target=lambda path=path: uvloop.run(measure(path, model, adapter))
        )
        child.start()
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
