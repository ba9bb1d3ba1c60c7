"""Declares a setting as a dataclass field. Flags, engine-file keys and keywords come from it."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

from dynamo_mm.config.values import Reader, boolean, one_of, read_value

# What the help shows for a value, by the last word of the setting's name.
_FORMS = {
    **dict.fromkeys(("timeout", "seconds", "interval"), "SECONDS"),
    **dict.fromkeys(("rate", "fraction"), "SHARE"),
    **{"ms": "MS", "mb": "MB", "gb": "GB", "kwargs": "JSON", "args": "FILE", "name": "NAME"},
}


@dataclass(frozen=True)
class Setting:
    default: Any
    reader: Reader  # it holds the type and the range
    help: str
    name: str = ""
    form: str = ""  # of its value, where the name does not tell
    # Our spelling comes first, then other tools'. "*" stands for the setting's name.
    flags: Sequence[str] = ("--*",)
    keys: Sequence[str] = ("*",)  # in an engine file, for the settings of an engine
    repeats: bool = False  # the values of a repeated flag are joined with commas
    per_role: bool = False  # it takes a value for all roles, or ROLE:VALUE

    @property
    def flag(self) -> str:
        return self.flags[0]

    @property
    def is_switch(self) -> bool:
        return self.reader is boolean

    def read(self, text: str | Sequence[str]) -> Any:
        return read_value(self.flag, self.reader, text if isinstance(text, str) else ",".join(text))


def setting(default: Any, reader: Reader | Sequence[str], help: str, **details: Any) -> Any:
    """`reader` may list the choices. `details` are the other fields of `Setting`, or `secret`."""
    if not callable(reader):
        details["form"], reader = "|".join(reader), one_of(*reader)
    is_shown = not details.pop("secret", False)
    metadata = {"setting": Setting(default, reader, help, **details)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata, repr=is_shown)


def settings_of(config: Any) -> Iterator[Setting]:
    for each in fields(config):
        if declared := each.metadata.get("setting"):
            yield replace(
                declared,
                name=each.name,
                default=None if declared.default is MISSING else declared.default,
                form=declared.form or _FORMS.get(each.name.rpartition("_")[2], "N"),
                flags=[flag.replace("*", each.name.replace("_", "-")) for flag in declared.flags],
                keys=[key.replace("*", each.name) for key in declared.keys],
            )


def pick(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Those of the values that belong to this class."""
    return {each.name: values[each.name] for each in fields(config) if each.name in values}
