import asyncio

from dynamo_mm.protocol.link import Link, SharedLink, listen


def test_messages_of_two_threads_stay_whole_and_in_order_through_a_full_socket():
    asyncio.run(exchange())


async def exchange():
    sizes = [10, 3_000_000, 1, 70_000, 5] * 8

    async def talk(link):
        def from_a_thread():
            for number, size in enumerate(sizes):
                link.send(("thread", number, bytes(size)))

        sending = asyncio.ensure_future(asyncio.to_thread(from_a_thread))
        for number, size in enumerate(sizes):
            link.send(("loop", number, bytes(size)))
            await asyncio.sleep(0.001)
        await sending
        await link.receive()

    listener, address = await listen("127.0.0.1", talk, SharedLink)
    async with listener, asyncio.timeout(60):
        link, got = await Link.connect(*address), {"thread": [], "loop": []}
        for _ in range(2 * len(sizes)):
            sender, number, content = await link.receive()
            got[sender].append((number, len(content)))
        link.send("done")
        assert got["thread"] == got["loop"] == list(enumerate(sizes))
        (end,) = await asyncio.gather(link.receive(), return_exceptions=True)
        assert isinstance(end, ConnectionError)
        link.close()
