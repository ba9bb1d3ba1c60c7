"""Ranks as threads of this process, with real gloo, sockets and NIXL."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from dynamo_mm.engine.decode_graphs import DecodeGraphs
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.parallel.collectives import Collectives
from dynamo_mm.engine.parallel.follower import Follower
from dynamo_mm.engine.parallel.leader import LeaderEngine
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.transfer.interface import NoTransport
from dynamo_mm.transfer.sharded import ShardedTransport
from dynamo_mm.workers.spec import parts_for
from tests.support.local import nixl_transport, tiers_of

CPU = torch.device("cpu")


def on_every_rank(size, function):
    store = dist.HashStore()

    def run(rank):
        return function(Collectives(store, rank, size, CPU, "127.0.0.1"))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def engines(sizes, *, graphs=False, tiers=False):
    """For `local_deployment`. `sizes` are by role. A leader gets its followers as `.others`."""

    def load_engine(deployment, role):
        needs = Needs(*parts_for(role, deployment.counts))
        is_alone = len(deployment.counts) == 1 and not tiers
        connect = (lambda _: NoTransport()) if is_alone else nixl_transport
        if sizes.get(role, 1) == 1:
            loaded = load(deployment.model, deployment.engine, needs, CPU)
            return TorchEngine(loaded, partial(ShardedTransport, connect))

        def start(ranks):
            own = replace(needs, agree=ranks.least, tower=needs.tower and not ranks.rank)
            loaded = load(deployment.model.shard(ranks), deployment.engine, own, CPU)
            if graphs:
                parts = loaded.decoder, loaded.pools, loaded.model.shape
                replays = DecodeGraphs(*parts, [2, 4], loaded.max_seq_len, lambda run: run)
                loaded = replace(loaded, graphs=replays, overlap=True)
            if ranks.rank:
                return Follower(loaded, ranks, connect)
            return LeaderEngine(loaded, ranks, connect, **tiers_of(loaded) if tiers else {})

        leader, *followers = on_every_rank(sizes[role], start)
        for follower in followers:
            threading.Thread(target=_follow, args=(follower,), daemon=True).start()
        leader.others = followers
        return leader

    return load_engine


def _follow(follower):
    with contextlib.closing(follower), contextlib.suppress(EOFError, ConnectionError):
        while True:
            follower.obey()
