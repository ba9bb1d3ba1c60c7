"""A frontend with one model, and the journal that a supervisor would keep for it."""

from dynamo_mm.api.app import Frontend
from dynamo_mm.api.orders import JOURNAL
from dynamo_mm.api.responses.journal import Journal
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.catalog import Catalog
from dynamo_mm.serving.service import Service


def lone_frontend(config, model, backend, administer=None, journal=None):
    """`administer(name, *arguments)` takes the other orders."""
    journal = journal or Journal(config)

    async def order(name, *arguments):
        if name in JOURNAL:
            return await getattr(journal, name)(*arguments)
        if administer is None:
            raise RequestError("This deployment has no supervisor.", 409)
        return await administer(name, *arguments)

    catalog = Catalog()
    services = [Service(config, model, backend, catalog.media)]
    catalog.set_services(services, services)
    return Frontend(config, catalog, order)
