"""The least code that takes messages through an adapter, a tower and a decoder."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from dynamo_mm.engine.token_layout import runs_of
from dynamo_mm.kernels import select_kernels
from dynamo_mm.kernels.batch import STATES, block_size_of
from dynamo_mm.models.lone_sequence import LoneSequence
from dynamo_mm.models.media import SampledClip, VideoInfo
from dynamo_mm.models.registry import open_model

BLOCK_SIZE = 16


def picture(width, height, seed=0):
    """Smooth at a large scale, so that it survives shrinking."""
    cells = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC)


def image_part(width, height, seed=0):
    return {"type": "image", "image": picture(width, height, seed)}


def video_part(frames, fps, width=56, height=40):
    clip = [np.asarray(picture(width, height, seed)) for seed in range(frames)]
    return {"type": "video", "video": clip, "fps": fps}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def pools_for(shape, tokens, block_size, dtype, device):
    """Enough for one sequence of so many tokens."""
    pools = (group.pool(tokens // block_size + 1, block_size, dtype) for group in shape.caches)
    sized = (pool[:2] if block_size_of(pool) == STATES else pool for pool in pools)
    return [torch.zeros(pool.shape, dtype=pool.dtype, device=device) for pool in sized]


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


@dataclass
class Prompt:
    token_ids: np.ndarray
    positions: np.ndarray
    tiles: list
    tile_rows: list


class Driver:
    def __init__(self, directory, dtype=torch.float32, quantization=None):
        self.model = open_model(directory)
        self.kernels = select_kernels(torch.device("cpu"), dtype)
        self.tokenizer = self.model.load_tokenizer()
        self.adapter = self.model.load_adapter(self.tokenizer)
        self.decoder = self.model.load_decoder(self.kernels, quantization)
        self.tower = self.model.load_tower(self.kernels, quantization) if self.adapter else None

    def process(self, part, **options):
        if part["type"] == "image":
            return self.adapter.process_image(part["image"], options, low_detail=False)
        frames, fps = part["video"], part["fps"]
        info = VideoInfo(len(frames) / fps, fps, frames[0].shape[1], frames[0].shape[0])
        plan = self.adapter.plan_frames(info, options, None, None, 3072)
        sampled = [plan.transform(frames[round(time * fps)]) for time in plan.times]
        return self.adapter.process_video(SampledClip(info, sampled, plan.times))

    def prompt(self, messages, **options):
        rest = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
        items = [self.process(part, **options) for part in parts if part["type"] != "text"]
        text = ""
        for item in items:
            before, rest = rest.split(self.adapter.markers[item.layout.modality], 1)
            text += before + self.adapter.expand(item.layout)
        token_ids = np.array(self.tokenizer.encode(text + rest, add_special_tokens=False))
        layouts = [item.layout for item in items]
        positions = self.adapter.positions(token_ids, layouts) if self.adapter else None
        if positions is None:
            positions = np.tile(np.arange(len(token_ids)), (self.model.shape.position_axes, 1))
        tiles = [tile for item in items for tile in item.tiles]
        rows = [count for layout in layouts for count in self.adapter.tile_rows(layout)]
        return Prompt(token_ids, positions, tiles, rows)

    @torch.inference_mode()
    def logits(self, prompt, chunk=10**6, last=10**6):
        """The logits of the `last` tokens, computed `chunk` tokens at a time, or a whole span."""
        shape, length = self.model.shape, len(prompt.token_ids)
        token_ids, positions = torch.tensor(prompt.token_ids), torch.tensor(prompt.positions).long()
        rows = torch.zeros(length, shape.embedding_width, dtype=self.kernels.dtype)
        is_media = torch.zeros(length, dtype=torch.bool)
        if prompt.tiles:
            embeddings = finish(self.tower(prompt.tiles))
            assert [len(embedding) for embedding in embeddings] == prompt.tile_rows
            is_media = torch.isin(token_ids, torch.tensor([*self.adapter.placeholder_ids.values()]))
            rows[is_media] = torch.cat(embeddings)
        ends = np.arange(1, length + 1)
        for run in runs_of(is_media.numpy() & np.isin(prompt.token_ids, shape.two_way_tokens)):
            ends[run.start : run.stop] = run.stop
        pools = pools_for(shape, length, BLOCK_SIZE, self.kernels.dtype, self.kernels.device)
        sequence, logits, start = LoneSequence(self.decoder, pools), [], 0
        while start < length:
            span = torch.arange(start, ends[min(start + chunk, length) - 1])
            where = is_media[span].nonzero()[:, 0]
            media = (where, rows[span][where]) if len(where) else None
            wanted = (span >= length - last).nonzero()[:, 0]
            visible = ends[start : start + len(span)] if shape.two_way_tokens else None
            logits.append(
                sequence.extend(token_ids[span], positions[:, span], media, wanted, visible)
            )
            start += len(span)
        return torch.cat(logits)


@torch.inference_mode()
def assert_matches(driver, oracle, messages, chunks=(10**6, 13), tolerance=2e-4, **options):
    """The same prompt ids as transformers, and the same logits at every token."""
    prompt, inputs = driver.prompt(messages, **options), oracle.inputs(messages, **options)
    assert prompt.token_ids.tolist() == inputs["input_ids"][0].tolist()
    if driver.model.shape.position_axes == 3 and prompt.tiles:
        positions, _ = oracle.model.model.get_rope_index(**inputs)
        assert prompt.positions.tolist() == positions[:, 0].tolist()
    expected = oracle.model(**inputs).logits[0]
    for chunk in chunks:
        torch.testing.assert_close(driver.logits(prompt, chunk), expected, atol=tolerance, rtol=0)
