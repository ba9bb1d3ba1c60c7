"""Follows the files of `serve --config`, and applies their models as `deploy` would."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.models import SERVER_WIDE, check_names, chosen_settings, within
from dynamo_mm.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0


class ServerFiles:
    def __init__(self, paths: Sequence[Path], read: Callable[[], DeploymentConfig]) -> None:
        """`read` gives the server that the files now describe, or raises `StartupError`."""
        self._paths, self._read = paths, read
        self._seen = self._contents()

    async def follow(
        self,
        server: DeploymentConfig,
        deploy: Callable[[DeploymentConfig], Awaitable[None]],
        remove: Callable[[str], Awaitable[None]],
    ) -> None:
        """Only entries that were edited count, so what an admin did to the others stays."""
        applied = {model.name: model for model in server.models}
        while True:
            await self._await_edit()
            try:
                edited = await asyncio.to_thread(self._read)
                check_names(model.name for model in edited.models)
                _name_what_needs_a_restart(server, edited)
                wanted = {model.name: within(server, model) for model in edited.models}
                for name, model in wanted.items():
                    if model != applied.get(name):
                        await deploy(model)
                        applied[name] = model
                # Last, so that nothing is lost by a new name whose model cannot start.
                for name in applied.keys() - wanted.keys():
                    del applied[name]
                    with suppress(RequestError):  # an admin has removed it already
                        await remove(name)
                logger.info("The edit of the server's file is applied")
            except (StartupError, RequestError) as error:
                logger.error("The edit of the server's file is not applied in full: %s", error)

    async def _await_edit(self) -> None:
        """A file that an editor is still writing may be valid, and lack models."""
        earlier, now = self._seen, self._seen
        while now == self._seen or now != earlier:
            await asyncio.sleep(_CHECK_SECONDS)
            earlier, now = now, await asyncio.to_thread(self._contents)
        self._seen = now

    def _contents(self) -> list[bytes]:
        contents = []
        for path in self._paths:
            with suppress(OSError):  # `read` will name the cause
                if path.is_file():  # a pipe can be read only once
                    contents.append(path.read_bytes())
        return contents


def _name_what_needs_a_restart(server: DeploymentConfig, edited: DeploymentConfig) -> None:
    running, wanted = chosen_settings(server), chosen_settings(edited)
    if names := sorted(name for name in SERVER_WIDE if running.get(name) != wanted.get(name)):
        logger.warning("These changes need a restart: %s", ", ".join(names).replace("_", "-"))
