"""What a frontend may ask of its supervisor."""

from collections.abc import Awaitable
from typing import Any, Protocol

# The names of the supervisor's methods, and of its journal's.
ADMINISTRATION = ("resize", "put_model", "remove_model", "load_adapter", "unload_adapter")
JOURNAL = ("put", "begin", "exchange", "read", "cancel", "answer")


class Order(Protocol):
    def __call__(self, name: str, /, *arguments: Any) -> Awaitable[Any]:
        """Raises `RequestError`. It is carried out whole, even if its caller stops waiting."""
