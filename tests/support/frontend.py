"""A frontend with one model, and the journal that a supervisor would keep for it."""

from dynamo_mm.errors import RequestError
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.app import Frontend
from dynamo_mm.server.orders import JOURNAL
from dynamo_mm.server.service import Service
from dynamo_mm.server.store.journal import Journal


def lone_frontend(config, model, backend, administer=None, journal=None):
    """`administer(name, *arguments)` takes the other orders."""
    journal = journal or Journal(config)

    async def order(name, *arguments):
        if name in JOURNAL:
            return await getattr(journal, name)(*arguments)
        if administer is None:
            raise RequestError("This deployment has no supervisor.", 409)
        return await administer(name, *arguments)

    catalog, services = Catalog(), [Service(config, model, backend)]
    catalog.set_services(services, services)
    return Frontend(config, catalog, order)
