"""Prints what models make of a picture and a clip, and whether torchvision was loaded for it."""

import hashlib
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from dynamo_mm.models.media import SampledClip, VideoInfo
from dynamo_mm.models.registry import open_model
from dynamo_mm.models.stand_in.finder import stand_in


def describe(folder):
    model = open_model(folder)
    adapter = model.load_adapter(model.load_tokenizer())
    pixels = np.random.default_rng(0).integers(256, size=(150, 233, 3), dtype=np.uint8)
    items = [adapter.process_image(Image.fromarray(pixels), {}, low_detail=False)]
    if "video" in model.modalities:
        info = VideoInfo(3.0, 10.0, 233, 150)
        plan = adapter.plan_frames(info, {}, None, None, 3000)
        frames = [plan.transform(pixels)] * len(plan.times)
        items.append(adapter.process_video(SampledClip(info, frames, plan.times)))
    digest = hashlib.sha256()
    for item in items:
        digest.update(f"{item.layout} {adapter.expand(item.layout)}".encode())
        digest.update(b"".join(tile.tobytes() for tile in item.tiles))
    return f"{folder.name} {digest.hexdigest()}"


if __name__ == "__main__":
    stand_in(always=True)
    print(*(describe(Path(each)) for each in sys.argv[1:]), sep="\n")
    print("torchvision.extension" in sys.modules)
