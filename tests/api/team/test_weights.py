"""Where two tenants want more than there is, the one of weight 3 gets three times the other's."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from dynamo_mm.api.responses.journal import Journal
from dynamo_mm.api.responses.shelf import Record
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media import lanes
from dynamo_mm.media.memory import Claim, MemoryBudget
from dynamo_mm.media.requester import REQUESTER, Requester
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.protocol.request import Prompt, Sampling
from dynamo_mm.router.cache_index import CacheIndex
from dynamo_mm.router.peer import Peer
from dynamo_mm.router.router import Router
from dynamo_mm.state.store import Store

BIG, SMALL = Standing("big", 3), Standing("small", 1)
ARRIVALS = [SMALL] * 60 + [BIG] * 60
ROOM = 40


async def lane_turns():
    lane, gate, served = lanes.Lane("test", 1, 30), threading.Event(), []

    async def decode(standing):
        REQUESTER.set(Requester(standing))
        await lane.run(lambda _: (gate.wait(30), served.append(standing)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "time", SimpleNamespace(monotonic=lambda: len(served) / 1000))
        asyncio.get_running_loop().call_soon(lambda: asyncio.get_running_loop().call_soon(gate.set))
        await asyncio.gather(*map(decode, ARRIVALS))
    lane.close()
    return served[:ROOM]


async def memory_held():
    budget = MemoryBudget(ROOM)
    (earlier := Claim(budget, Standing())).hold_media(ROOM)
    claims = [Claim(budget, standing) for standing in ARRIVALS]
    uploads = [asyncio.create_task(claim.hold_body(1)) for claim in claims]
    await asyncio.sleep(0)
    earlier.release()
    held = [claim.standing for claim in claims if claim.held]
    for claim in claims:
        claim.release()
    for upload in uploads:
        upload.cancel()
    return held


async def router_places():
    router = Router(RouterConfig(max_requests=ROOM))
    for standing in ARRIVALS * 2:
        try:
            router.submit(Prompt(np.ones(1, np.int32), standing=standing), {}, [Sampling(1)])
        except RequestError as error:
            assert error.status == 429
    kept = [request.standing for request in router._requests]
    await router.close()
    return kept


async def assets_sent():
    sent = []
    link = SimpleNamespace(
        send=lambda each: sent.append(each.asset), drain=lambda: asyncio.sleep(0)
    )
    peer = Peer("", SimpleNamespace(disk=""), link, CacheIndex(), "")
    for standing in ARRIVALS:
        peer.supply(peer.open(None), standing, standing)
    await peer._sending
    return sent[:ROOM]


async def responses_stored():
    ids = [f"{number:03}" for number in range(len(ARRIVALS))]
    config = FrontendConfig("tiny", response_store_mb=(ROOM + 0.5) / 10)
    with Store(None, config) as store:
        journal = Journal(config, store)
        for standing, key in zip(ARRIVALS, ids, strict=True):
            await journal.put(standing, Record(key, key.encode().ljust(104_000), [], {}))
        return [s for s in (BIG, SMALL) for _ in await journal.answer("reply", s.tenant, ids)]


@pytest.mark.parametrize(
    "divide", [lane_turns, memory_held, router_places, assets_sent, responses_stored]
)
def test_what_is_scarce_is_divided_by_weight(divide):
    served = asyncio.run(divide())
    assert len(served) == ROOM and 29 <= served.count(BIG) <= 31


def test_running_background_responses_take_room_by_weight(own_desks):
    async def fill():
        journal = own_desks(response_store_mb=1).responses
        for number, standing in enumerate([SMALL, BIG, BIG, BIG] * 100):
            try:
                recipe = bytes(4000 + number)
                await journal.begin(standing, recipe, Record(str(number), b"", [], {}), {})
            except RequestError as error:
                assert error.status == 429
        return [each.standing for each in journal.running.values()]

    running = asyncio.run(fill())
    assert len(running) < 400
    assert running.count(BIG) / running.count(SMALL) == pytest.approx(3, rel=0.1)
