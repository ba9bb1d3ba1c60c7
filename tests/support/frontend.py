"""A frontend with one model, and the desks that a supervisor would keep for it."""

from contextlib import ExitStack

from dynamo_mm.api.app import Frontend
from dynamo_mm.api.desks import Desks
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.catalog import Catalog
from dynamo_mm.serving.service import Service
from dynamo_mm.state.store import Store


class LoneFrontend(Frontend):
    async def drain(self, timeout):
        with self.own_store:
            await super().drain(timeout)
            await self.desks.batches.close()


def lone_frontend(config, model, backend, administer=None, desks=None):
    """`administer(name, *arguments)` takes the other orders."""

    async def order(name, *arguments):
        if "." in name:
            return await frontend.desks.obey(name, *arguments)
        if administer is None:
            raise RequestError("This deployment has no supervisor.", 409)
        return await administer(name, *arguments)

    catalog = Catalog()
    services = [Service(config, model, backend, catalog.media)]
    catalog.set_services(services, services)
    frontend = LoneFrontend(config, catalog, order)
    frontend.own_store = ExitStack()
    frontend.desks = desks or Desks(config, frontend.own_store.enter_context(Store(None, config)))
    return frontend
