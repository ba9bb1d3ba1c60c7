"""An engine whose model makes each token a checksum of what it can see in every cache group.

One wrong block, row or position therefore changes every later token.
"""

import copy
import dataclasses
import zlib

import numpy as np
import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.token_layout import runs_of
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.models.caches import KvGroup, StateGroup
from dynamo_mm.protocol import codec
from dynamo_mm.protocol.messages import Failed, NeedAssets, Output, Supply
from dynamo_mm.protocol.request import AdapterData, MediaItem, Prompt, Tile, TileData
from dynamo_mm.transfer.interface import NoTransport

VOCABULARY = 200
PLACEHOLDER = 0
POISON = 7777
_WIDTH = 4
FULL, WINDOW, CHUNK = KvGroup(1, 1), KvGroup(1, 1, window=7), KvGroup(1, 1, chunk=12)
STATE = StateGroup(1)
MIXES = {
    "full": (FULL,),
    "window": (KvGroup(1, 1, window=29),),
    "state": (STATE,),
    "full+chunk": (FULL, CHUNK),
    "full+state": (FULL, STATE),
    "all": (FULL, WINDOW, CHUNK, STATE),
}
_HELD = ("running", "waiting", "leases", "kv_blocks_used", "embedding_pages_used")


def checksum(values):
    return 1 + zlib.crc32(np.asarray(values, np.float32).tobytes()) % (VOCABULARY - 1)


def fold(state, values):
    for value in values:
        state = (31 * int(state) + int(value)) % 65521
    return state


class Decoder:
    """With `two_way`, what a picture's token stores depends on where its run ends."""

    def __init__(self, groups, two_way):
        self._groups, self._two_way = groups, two_way

    def forward(self, step):
        values = step.token_ids.numpy().astype(np.float32)
        if step.media is not None:
            values[step.media[0].numpy()] = step.media[1][:, 0].numpy()
        positions = step.positions[0].numpy()
        values += 10_000 * positions
        if self._two_way and (ends := step.caches[0].batch.visible_ends) is not None:
            values += 100 * (ends.numpy() - positions - 1)
        seen, wanted = {}, step.wanted.tolist()
        for group, (pool, batch) in zip(self._groups, step.caches, strict=True):
            for start, count, context, *table in batch.host_table.tolist():
                own = values[start : start + count]
                remember = _remember_state if group == STATE else _remember_kv
                ends = [row - start + 1 for row in wanted if start <= row < start + count]
                visible = remember(group, pool.numpy(), np.array(table), own, context, ends)
                for end, values_seen in zip(ends, visible, strict=True):
                    seen.setdefault(start + end - 1, []).extend(values_seen)
        if (step.token_ids == POISON).any():  # once every cache has been changed
            raise RuntimeError("poisoned")
        return torch.tensor([checksum(seen[row]) for row in wanted], dtype=torch.long)

    def logits(self, hidden):
        return torch.zeros(len(hidden), VOCABULARY).scatter_(1, hidden[:, None], 1)


def _remember_state(group, pool, table, values, context, ends):
    source, target = table
    assert (source < 0) == (len(values) == context) and 0 <= target < len(pool) - 1
    before = 0 if source < 0 else pool[source].item()
    pool[target] = fold(before, values)
    return [[fold(before, values[:end])] for end in ends]


def _remember_kv(group, pool, table, values, context, ends):
    places = np.arange(group.reach.first_key(context - len(values)), context)
    index, slots = np.divmod(places, pool.shape[-2])
    blocks, cells = table[index], pool[:, 0, 0, 0, :, 0]
    assert (blocks >= 0).all()
    cells[blocks[-len(values) :], slots[-len(values) :]] = values
    stored, lengths = cells[blocks, slots], [context - len(values) + end for end in ends]
    return [stored[(group.reach.first_key(n - 1) <= places) & (places < n)] for n in lengths]


def tower(tiles):
    yield
    if any(pixels[0] == 255 for pixels in tiles):
        raise RuntimeError("poisoned")
    rows = [torch.tensor(tile_values(*map(int, pixels)), dtype=torch.float32) for pixels in tiles]
    return [values[:, None].repeat(1, _WIDTH) for values in rows]


def tile_values(name, rows):
    return [1000 + 37 * name + row for row in range(rows)]


def make_prompt(pieces, two_way=False):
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
    for run in runs_of(np.array(token_ids) == PLACEHOLDER) if two_way else ():
        for place in run:
            seen[place] += 100 * (run.stop - place - 1)
    return Prompt(np.array(token_ids, np.int32), tuple(items)), seen


def expected(seen, count, groups=(FULL,)):
    seen = list(seen)
    for _ in range(count):
        values, visible = np.array(seen) + 10_000 * np.arange(len(seen)), []
        for group in groups:
            is_state = group == STATE
            visible.extend(
                [fold(0, values)] if is_state else values[group.reach.first_key(len(seen) - 1) :]
            )
        seen.append(checksum(visible))
    return seen[-count:]


class Echo:
    """Stands where the router would: it supplies tiles and collects the events."""

    def __init__(
        self,
        model,
        groups=(FULL,),
        *,
        two_way=False,
        overlap=False,
        pages=64,
        connect=None,
        stores=(),
        **settings,
    ):
        self.groups, self.two_way = groups, two_way
        model, decoder = copy.copy(model), Decoder(groups, two_way)
        spans = (PLACEHOLDER,) * two_way
        model.shape = dataclasses.replace(model.shape, caches=groups, two_way_tokens=spans)
        model.load_decoder = lambda *_: decoder
        config = EngineConfig(dtype="float32", embedding_cache_gb=0, **settings)
        loaded = load(model, config, Needs(tower=False), torch.device("cpu"))
        embeddings = torch.zeros(pages, loaded.embeddings.shape[1], _WIDTH)
        loaded = dataclasses.replace(loaded, tower=tower, embeddings=embeddings, overlap=overlap)
        self.engine = TorchEngine(loaded, connect or (lambda _: NoTransport()), stores=stores)
        self.tokens, self.failures, self.events = {}, {}, []

    def step(self):
        if not self.engine.wait(0):
            return False
        for event in self.engine.step().events:
            self.events.append(event)
            if isinstance(event, NeedAssets):
                for key in event.keys:
                    data = TileData(key, np.frombuffer(key, np.uint8))
                    if len(key) == 1:  # an adapter that changes nothing
                        data = AdapterData(key, codec.encode(()))
                    self.engine.submit(Supply(event.job, data))
            elif isinstance(event, Output):
                self.tokens.setdefault(event.job, []).append(event.token.token_id)
            elif isinstance(event, Failed):
                self.failures[event.job] = event
        return True

    def finish(self):
        assert any(not self.step() for _ in range(20_000)), "the engine spins"

    def held(self):
        stats = self.engine.stats()
        held = {name: getattr(stats, name) for name in _HELD if getattr(stats, name)}
        assert held or not any(group.claimed for group in self.engine._groups)
        return held
