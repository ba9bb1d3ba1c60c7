"""A routing decision and a KV transfer: `python -m tests.router.measure`."""

import multiprocessing
import queue
import random
import statistics
import time
from types import SimpleNamespace

import torch

from dynamo_mm.engine.cache.memory import allocate
from dynamo_mm.protocol.request import Tile
from dynamo_mm.router.cache_index import CacheIndex
from dynamo_mm.router.peer import Peer
from dynamo_mm.router.policy import Demand, Policy
from dynamo_mm.transfer.interface import PageRead, cache_region
from tests.support.local import nixl_transport

WORKERS = 1000
BLOCK = (30, 2, 3, 32, 64)  # the default model's
POOL_BLOCKS, MOVED_BLOCKS = 1024, 64


def timed(work, repeats):
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return seconds


def decisions():
    """Prompts of 2,048 tokens and 13 tiles. Each worker holds parts of ten among 200 prompts."""
    rng, index = random.Random(0), CacheIndex()
    prompts = [[rng.randbytes(16) for _ in range(77)] for _ in range(200)]
    demands = [Demand(2048, keys[:64], [Tile(key, 64) for key in keys[64:]]) for keys in prompts]
    engine, peers = SimpleNamespace(block_size=32), []
    for _ in range(WORKERS):
        peers.append(Peer("", engine, None, index, ""))
        peers[-1].expect(peers[-1].open(None), rng.uniform(0, 4000), ())
        for keys in rng.sample(prompts, 10):
            index.update(peers[-1].slot, keys[: rng.randrange(65)] + keys[64:], ())
    policy = Policy("kv", index)
    seconds = timed(lambda: policy.for_prompt("aggregated", peers, rng.choice(demands)), 2000)
    cuts = statistics.quantiles(seconds, n=100)
    print(f"A decision among {WORKERS} workers: {cuts[49] * 1e3:.2f} ms, p99 {cuts[98] * 1e3:.2f}")


def filled_pool(value):
    return allocate((POOL_BLOCKS, *BLOCK), torch.bfloat16, torch.device("cpu")).fill_(value)


def scattered():
    return random.sample(range(POOL_BLOCKS), MOVED_BLOCKS)


def own_blocks(pipe):
    transport = nixl_transport({cache_region(0): filled_pool(1)})
    while pipe.recv():
        pipe.send(transport.offer("lease", cache_region(0), scattered()))
    transport.close()


def transfers():
    """The KV of 2,048 tokens, in scattered blocks, from another process."""
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    context.Process(target=own_blocks, args=(other_end,), daemon=True).start()
    pool, source, done = filled_pool(0), filled_pool(1), queue.SimpleQueue()
    transport, offers = nixl_transport({cache_region(0): pool}), []
    for _ in range(30):
        pipe.send(True)
        offers.append(pipe.recv())

    def read():
        transport.read(PageRead(offers.pop(), cache_region(0), 0, blocks := scattered()), done.put)
        assert done.get(timeout=60) and pool[blocks[-1], 0, 0, 0, 0, 0] == 1

    def copy():
        for start, end in zip(scattered(), scattered(), strict=True):
            target[end] = origin[start]

    origin, target = (each.view(torch.int16).numpy() for each in (source, pool))
    for name, work in {"NIXL": read, "memcpy": copy}.items():
        rate = MOVED_BLOCKS * pool[0].nbytes / statistics.median(timed(work, 30))
        print(f"{name}: {rate / 1e9:.1f} GB/s")
    pipe.send(False)
    transport.close()


if __name__ == "__main__":
    decisions()
    transfers()
