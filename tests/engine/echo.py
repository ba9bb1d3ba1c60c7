"""An engine whose model makes each token a checksum of the KV that it can see.

One wrong block, row or position therefore changes every later token.
"""

import dataclasses
import zlib

import numpy as np
import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.protocol.messages import Failed, NeedTiles, Output, SupplyTile
from dynamo_mm.protocol.request import MediaItem, Prompt, Tile, TileData
from dynamo_mm.transfer.interface import NoTransport

VOCABULARY = 200
PLACEHOLDER = 0
POISON = 7777
_WIDTH = 4
_HELD = ("running", "waiting", "leases", "kv_blocks_used", "embedding_pages_used")


def checksum(values):
    return 1 + zlib.crc32(np.asarray(values, np.float32).tobytes()) % (VOCABULARY - 1)


def decoder(token_ids, positions, media, kv, batch, logit_rows):
    if (token_ids == POISON).any():
        raise RuntimeError("poisoned")
    values = token_ids.float()
    if media is not None:
        values[media[0]] = media[1][:, 0]
    values += 10_000 * positions[0]
    logits = torch.zeros(len(token_ids), VOCABULARY)
    for start, count, context, *table in batch.host_table.tolist():
        rows, blocks = slice(start, start + count), torch.tensor(table)
        places = torch.arange(context)
        block, slot = blocks[places // batch.block_size], places % batch.block_size
        new = slice(context - count, context)
        kv[block[new], 0, 0, 0, slot[new], 0] = values[rows]
        logits[rows.stop - 1, checksum(kv[block, 0, 0, 0, slot, 0])] = 1
    return logits[logit_rows]


def tower(tiles):
    yield
    if any(pixels[0] == 255 for pixels in tiles):
        raise RuntimeError("poisoned")
    rows = [torch.tensor(tile_values(*map(int, pixels)), dtype=torch.float32) for pixels in tiles]
    return [values[:, None].repeat(1, _WIDTH) for values in rows]


def tile_values(name, rows):
    return [1000 + 37 * name + row for row in range(rows)]


def make_prompt(pieces):
    """A piece is a token, or a picture as (name, rows). Also returns what the model should see."""
    token_ids, seen, items = [], [], []
    for piece in pieces:
        if isinstance(piece, int):
            token_ids.append(piece)
            seen.append(piece)
        else:
            key, rows = bytes(piece), piece[1]
            items.append(MediaItem(key, len(token_ids), rows, PLACEHOLDER, (Tile(key, rows),)))
            token_ids += [PLACEHOLDER] * rows
            seen += tile_values(*piece)
    return Prompt(np.array(token_ids, np.int32), tuple(items)), seen


def expected(seen, count):
    seen = list(seen)
    for _ in range(count):
        seen.append(checksum(np.array(seen) + 10_000 * np.arange(len(seen))))
    return seen[-count:]


class Echo:
    """Stands where the router would: it supplies tiles and collects the events."""

    def __init__(self, model, *, overlap=False, pages=64, connect=None, **settings):
        config = EngineConfig(dtype="float32", embedding_cache_gb=0, **settings)
        loaded = load(model, config, Needs(tower=False), torch.device("cpu"))
        embeddings = torch.zeros(pages, loaded.embeddings.shape[1], _WIDTH)
        loaded = dataclasses.replace(
            loaded, decoder=decoder, tower=tower, embeddings=embeddings, overlap=overlap
        )
        self.engine = TorchEngine(loaded, connect or (lambda _: NoTransport()))
        self.tokens, self.failures, self.events = {}, {}, []

    def step(self):
        if not self.engine.wait(0):
            return False
        for event in self.engine.step().events:
            self.events.append(event)
            if isinstance(event, NeedTiles):
                for key in event.keys:
                    data = TileData(key, np.frombuffer(key, np.uint8))
                    self.engine.submit(SupplyTile(event.job, data))
            elif isinstance(event, Output):
                self.tokens.setdefault(event.job, []).append(event.token.token_id)
            elif isinstance(event, Failed):
                self.failures[event.job] = event
        return True

    def finish(self):
        assert any(not self.step() for _ in range(20_000)), "the engine spins"

    def held(self):
        stats = self.engine.stats()
        return {name: getattr(stats, name) for name in _HELD if getattr(stats, name)}
