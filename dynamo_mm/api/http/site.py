"""What the handlers of one frontend share."""

from dataclasses import dataclass

from aiohttp import web

from dynamo_mm.api.http.keys import Keys
from dynamo_mm.api.orders import Order
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.media.memory import MemoryBudget
from dynamo_mm.serving.catalog import Catalog


@dataclass
class Site:
    config: FrontendConfig
    catalog: Catalog
    keys: Keys
    memory: MemoryBudget
    order: Order
    draining: bool = False


SITE = web.AppKey("site", Site)
