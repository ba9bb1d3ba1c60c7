"""A connection on a loop of its own, which lets blocking calls work inside a notebook's loop."""

import asyncio
import threading

from dynamo_mm.client.connection import Connection

_STOP_SECONDS = 10.0


class ConnectionThread:
    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        async def connect() -> Connection:
            return Connection(url, api_key, timeout)

        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self.connection = asyncio.run_coroutine_threadsafe(connect(), self.loop).result()

    def stop(self) -> None:
        """Ends the calls that are running. The collector may call it on any thread."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self._hang_up())
        self.loop.close()

    async def _hang_up(self) -> None:
        await self.connection.close()
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )
