"""The supervisor's desks, through which frontends use the store: `order("DESK.METHOD", ...)`."""

from typing import Any

from dynamo_mm.api.batches.desk import BatchDesk
from dynamo_mm.api.files.desk import FileDesk
from dynamo_mm.api.http.usage import UsageDesk
from dynamo_mm.api.responses.journal import Journal
from dynamo_mm.api.uuid_desk import UuidDesk
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.state.store import Store


class Desks:
    def __init__(self, config: FrontendConfig, store: Store) -> None:
        self.responses = Journal(config, store)
        self.usage = UsageDesk(store)
        self.uuids = UuidDesk(config, store)
        self.files = FileDesk(store)
        self.batches = BatchDesk(store)

    async def obey(self, name: str, /, *arguments: Any) -> Any:
        desk, _, method = name.partition(".")
        return await getattr(getattr(self, desk), method)(*arguments)
