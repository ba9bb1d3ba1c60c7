"""Writes docs/settings.md from the settings' declarations: python -m tests.config.settings_page"""

from pathlib import Path

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.flags import GROUPS
from dynamo_mm.config.models import SERVER_WIDE
from dynamo_mm.config.setting import settings_of

PATH = Path(__file__).parents[2] / "docs/settings.md"
_OPENING = """# Settings

<!-- Written by `python -m tests.config.settings_page`. -->

[configuration.md](configuration.md) says how these combine. Those marked * belong to the whole
server, and the rest to [each model](team.md#several-models).
"""


def _code(texts):
    return ", ".join(f"`{text}`" for text in texts).replace("|", r"\|")


def _row(each, with_keys):
    default = each.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    form = "" if each.is_switch else f" {'[ROLE:]' * each.per_role}{each.form}"
    flags = [each.flag + form, *each.flags[1:]] if each.flags else []
    cells = [
        _code(flags) + " *" * (each.name in SERVER_WIDE),
        *[_code(each.keys)] * with_keys,
        "" if default in (None, (), {}) else str(default).removesuffix(".0"),
        each.help,
    ]
    return f"| {' | '.join(cells)} |"


def page():
    lines = [_OPENING]
    for title, config in GROUPS.items():
        with_keys = config is EngineConfig
        heads = ["Flag", *["Key in an engine file"] * with_keys, "Default", "Meaning"]
        lines += [
            f"## {title.capitalize()}\n",
            f"| {' | '.join(heads)} |",
            "|---" * len(heads) + "|",
        ]
        lines += [*(_row(each, with_keys) for each in settings_of(config)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
