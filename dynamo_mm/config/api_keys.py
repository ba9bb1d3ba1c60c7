"""Reads the file of API keys. No message holds a key."""

import fcntl
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynamo_mm.config.frontend import read_api_key
from dynamo_mm.config.values import Reader, boolean, number, read_value, whole
from dynamo_mm.config.yaml_file import YamlKey, read_yaml
from dynamo_mm.errors import StartupError


@dataclass(frozen=True)
class ApiKey:
    tenant: str
    weight: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrent_requests: int | None = None
    models: tuple[str, ...] | None = None  # None allows all
    admin: bool = False


def digest_of(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _digest(text: str) -> bytes:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise ValueError("must be 64 hexadecimal digits")
    if (digest := bytes.fromhex(text)) == digest_of(""):
        raise ValueError("is the hash of an empty key")
    return digest


def _tenant(text: str) -> str:
    if not (text.strip() and text.isprintable() and len(text) <= 128):
        raise ValueError("must be a name of up to 128 printable characters")
    return text.strip()


_READERS: dict[str, Reader] = {
    "key": lambda text: digest_of(read_api_key(text)),
    "sha256": _digest,
    "tenant": _tenant,
    "weight": number("a number from 0.001 to 1000", lambda value: 1e-3 <= value <= 1e3),
    "requests_per_minute": whole(1),
    "tokens_per_minute": whole(1),
    "concurrent_requests": whole(1),
    "models": str,
    "admin": boolean,
}
_SHAPE = "the file must hold only `keys:`, and under it a list of keys"
_FIELDS = f"a key has only the fields {', '.join(_READERS)}"


def read_api_keys(path: Path) -> dict[bytes, ApiKey]:
    """By the SHA-256 of each key."""
    if not (listed := _listed(path)):
        raise StartupError(f"{path} lists no keys: {_SHAPE}")
    keys: dict[bytes, ApiKey] = {}
    for place, fields in listed.items(_among(_READERS, _FIELDS)):
        values = {name: _value(field) for name, field in fields.items()}
        digests = [values.pop(name) for name in ("key", "sha256") if name in values]
        if len(digests) != 1 or "tenant" not in values:
            raise StartupError(f"{place}: it needs a tenant, and either a key or its sha256")
        if digests[0] in keys:
            raise StartupError(f"{place}: this key is listed twice")
        keys[digests[0]] = ApiKey(**values)
    return keys


def add_api_key(path: Path, key: str, tenant: str, *, admin: bool) -> None:
    """Appends to the file, so that its comments stay. A new one is private to its owner."""
    name = json.dumps(read_value("the tenant", _tenant, tenant), ensure_ascii=False)
    lines = [f"- sha256: {digest_of(key).hex()}", f"  tenant: {name}", *["  admin: true"] * admin]
    try:
        with open(path, "a+b", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            earlier = path.read_bytes()
            if listed := _listed(path):
                read_api_keys(path)
                indent = " " * listed.node.start_mark.column
            else:
                lines, indent = ["keys:", *(f"  {line}" for line in lines)], ""
            added = "\n" * (earlier[-1:] not in b"\n") + "".join(f"{indent}{x}\n" for x in lines)
            if not _is_valid(earlier + added.encode()):
                raise StartupError(
                    f"cannot add to {path}: it must be UTF-8, and end in its keys' `- ` lines"
                )
            file.write(added.encode())
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def _is_valid(content: bytes) -> bool:
    with tempfile.NamedTemporaryFile(buffering=0) as trial:
        trial.write(content)
        try:
            return bool(read_api_keys(Path(trial.name)))
        except StartupError:
            return False


def _listed(path: Path) -> YamlKey | None:
    return read_yaml(path, _among(["keys"], _SHAPE)).get("keys")


def _among(names: Collection[str], complaint: str) -> Reader:
    def meaning(name: str) -> str:
        if name not in names:  # it may be a key that was put in a name's place
            raise ValueError(complaint)
        return name

    return meaning


def _value(field: YamlKey) -> Any:
    if field.is_null:
        raise field.error("has no value")
    reader = _READERS[field.name]
    return tuple(field.read_all(reader)) if field.name == "models" else field.read(reader)
