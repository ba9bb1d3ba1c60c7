"""What administrators have changed since a command was first given, for its next start.

The command wins where it was edited: a change to a model ends with an edit of that model's
settings. A command that has none of the same models is another server, with changes of its own.
"""

import hashlib
import json
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.models import SERVER_WIDE, ModelTexts, chosen_settings
from dynamo_mm.control.adapter_files import AdapterFiles
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.state.store import Store
from dynamo_mm.state.transaction import Transaction

_KIND = "changes"


@dataclass
class ModelChange:
    """It is stored as JSON, under these names."""

    settings: ModelTexts | None = None  # with which it was deployed
    is_removed: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    # By name, the stem of its parts' names, or None for a listed one that was unloaded.
    adapters: dict[str, str | None] = field(default_factory=dict)


class Changes:
    """Change `models`, and then `save`."""

    def __init__(self, store: Store, command: DeploymentConfig, on_demand: bool) -> None:
        """`command` is as it was given, before its models were pinned."""
        self.models: dict[str, ModelChange] = {}
        self._store = store
        self._listed = {model.name: _entry(model) for model in command.models}
        if on_demand:
            self._listed[command.name]["model"] = ""  # which is not the default model by name
        self._key = f"{_KIND}/{uuid.uuid4().hex}"
        self._files: dict[str, AdapterFiles] = {}  # by stem
        store.run_now(self._read)

    def of(self, name: str) -> ModelChange:
        return self.models.setdefault(name, ModelChange())

    def adapters(self, name: str, listed: Mapping[str, AdapterFiles]) -> dict[str, AdapterFiles]:
        own = self.of(name).adapters
        kept = {adapter: files for adapter, files in listed.items() if adapter not in own}
        return kept | {adapter: self._files[stem] for adapter, stem in own.items() if stem}

    def note_adapter(self, model: str, name: str, files: AdapterFiles | None) -> None:
        stem = self.of(model).adapters[name] = uuid.uuid4().hex if files else None
        if stem and files:
            self._files[stem] = files

    def note_deployment(self, config: DeploymentConfig, settings: ModelTexts | None) -> None:
        """Without settings, it is now an entry of the command's file. Loaded adapters stay."""
        earlier = self.of(config.name).adapters.items()
        adapters = {
            name: stem for name, stem in earlier if stem and name not in config.lora_modules
        }
        self.models[config.name] = ModelChange(settings, adapters=dict(adapters))
        if settings is None:
            self._listed[config.name] = _entry(config)

    def note_removal(self, name: str, *, from_file: bool) -> None:
        if from_file:
            self._listed.pop(name, None)
        self.models[name] = ModelChange(is_removed=bool(self._listed.get(name, {}).get("model")))

    async def save(self) -> None:
        """Raises `RequestError`."""
        models = {name: each for name, each in self.models.items() if each != ModelChange()}
        stems = {stem for each in models.values() for stem in each.adapters.values() if stem}
        self._files = {stem: self._files[stem] for stem in stems}
        parts = {
            f"{stem}/{part}": content
            for stem, files in self._files.items()
            for part, content in vars(files).items()
        }
        stored = {"listed": self._listed, "models": {n: asdict(m) for n, m in models.items()}}
        text = json.dumps(stored).encode()

        def write(db: Transaction) -> None:
            if not models:
                return db.remove(self._key)
            if not db.has("", _KIND, self._key):
                db.add(self._key, _KIND, Standing(), is_owed=True)
            held = {*db.names(self._key)}
            for name in held - parts.keys():
                db.detach(self._key, name)
            for name in parts.keys() - held:
                db.attach(self._key, name, parts[name])
            return db.attach(self._key, "changes", text)

        try:
            await self._store.run(write)
        except RequestError as error:
            raise RequestError(
                f"The change is made, but a restart would undo it. {error}", 507
            ) from None

    def _read(self, db: Transaction) -> None:
        query = "SELECT id FROM entries WHERE kind = ? ORDER BY rowid DESC"
        for (key,) in db.execute(query, _KIND).fetchall():
            stored = json.loads(db.read(key, "changes"))
            if _sources(stored["listed"]) & _sources(self._listed):
                break
        else:
            return
        self._key = key
        for name, fields in stored["models"].items():
            change, was, now = (
                ModelChange(**fields),
                stored["listed"].get(name),
                self._listed.get(name),
            )
            if was == now:
                self.models[name] = change
            elif was and now and was["model"] == now["model"] and change.settings is None:
                self.of(name).adapters = {n: stem for n, stem in change.adapters.items() if stem}
        for stem in (s for each in self.models.values() for s in each.adapters.values() if s):
            contents = (db.read(key, f"{stem}/{part}") for part in ("config", "weights"))
            self._files[stem] = AdapterFiles(*contents)


def _entry(model: DeploymentConfig) -> dict[str, str]:
    own = {name: value for name, value in chosen_settings(model).items() if name not in SERVER_WIDE}
    counts = {name: role.count for name, role in model.roles.items()}
    text = json.dumps([own, counts], sort_keys=True, default=str)
    return {"model": model.model, "settings": hashlib.sha256(text.encode()).hexdigest()}


def _sources(listed: Mapping[str, Mapping[str, str]]) -> set[tuple[str, str]]:
    return {(name, entry["model"]) for name, entry in listed.items()}
