"""Both ends of the link between a frontend and its supervisor."""

import asyncio
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from dynamo_mm.api import orders
from dynamo_mm.api.orders import SupervisorLink, take_orders
from dynamo_mm.control.chores import Chores
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.link import listen

# Longer than a piece, as one item and as many.
CONVERSATION = [random.Random(size).randbytes(size) for size in (3_000_001, *range(9000, 9300))]


@asynccontextmanager
async def supervised():
    chores, links, begun, release = Chores(), [], [], asyncio.Event()

    async def obey(name, *arguments):
        begun.append(name)
        if name == "read":
            await release.wait()
        if arguments and isinstance(arguments[0], Exception):
            raise arguments[0]
        return arguments

    async def talk(link):
        links.append(link)
        await take_orders(obey, chores.begin, link)

    server, address = await listen("127.0.0.1", talk)
    order = SupervisorLink(address).order
    try:
        async with asyncio.timeout(60):
            yield SimpleNamespace(**locals())
    finally:
        server.close()
        await chores.end()


async def refusal(order):
    with pytest.raises(RequestError) as caught:
        await order
    return str(caught.value), caught.value.status, caught.value.param


def test_orders_arrive_whole_and_in_turn_and_none_waits_for_anothers_outcome():
    async def scenario():
        async with supervised() as s:
            waiting = asyncio.create_task(s.order("read", 1))
            abandoned = asyncio.create_task(s.order("begin", CONVERSATION))
            await asyncio.sleep(0)
            abandoned.cancel()
            asked = [(CONVERSATION,), ({"\ud800": None},), (CONVERSATION[::-1], 2)]
            assert await asyncio.gather(*(s.order("put", *each) for each in asked)) == asked
            assert s.begun == ["read", "begin", "put", "put", "put"]
            s.release.set()
            assert await waiting == (1,)
            assert len(s.links) == 1

    asyncio.run(scenario())


def test_a_refusal_keeps_its_fields_and_a_fault_keeps_its_cause_to_the_log(caplog):
    async def scenario():
        async with supervised() as s:
            refused = s.order("put", RequestError("No.", 409, param="model"))
            assert await refusal(refused) == ("No.", 409, "model")
            text, status, _ = await refusal(s.order("put", KeyError("the-cause")))
            assert (status, "the-cause" in text, "the-cause" in caplog.text) == (500, False, True)

    asyncio.run(scenario())


def test_a_lost_link_or_a_late_outcome_fails_only_the_orders_that_wait(monkeypatch):
    async def scenario():
        async with supervised() as s:
            waiting = asyncio.create_task(s.order("read"))
            await s.order("put")
            s.links[0].close()
            assert (await refusal(asyncio.wait_for(waiting, 10)))[1] == 503
            assert await s.order("put", 1) == (1,)
            with monkeypatch.context() as patch:
                patch.setattr(orders, "_DESK_SECONDS", 0.05)
                assert (await refusal(s.order("read")))[1] == 503
            s.release.set()
            assert await s.order("put", 2) == (2,)

    asyncio.run(scenario())


def test_nothing_is_obeyed_without_the_secret():
    async def scenario():
        async with supervised() as s:
            stranger = SupervisorLink((*s.address[:2], bytes(32)))
            assert (await refusal(stranger.order("remove_model", "test")))[1] == 503
            assert not s.begun

    asyncio.run(scenario())
