"""What the handlers of one frontend share."""

from dataclasses import dataclass, field

from aiohttp import web

from dynamo_mm.api.http.keys import Keys
from dynamo_mm.api.orders import Order
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.media.memory import Claim, MemoryBudget
from dynamo_mm.serving.catalog import Catalog


@dataclass
class Site:
    config: FrontendConfig
    catalog: Catalog
    keys: Keys
    memory: MemoryBudget
    order: Order
    draining: bool = False
    live_claims: set[Claim] = field(default_factory=set)  # of its live sessions


SITE = web.AppKey("site", Site)
