"""The tables of docs/configuration.md say what the settings declare."""

import re
from pathlib import Path

import pytest

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.engine_keys import KNOWN, SETTINGS
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.node import NodeConfig
from dynamo_mm.config.setting import settings_of
from dynamo_mm.config.topology import Topology

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "configuration.md").read_text(encoding="utf-8")


def rows_under(heading):
    tables = re.findall(rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    lines = "".join(tables).replace("`", "").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


KEY_ROWS = {key: row[1:] for row in rows_under("Key") for key in row[0].split(", ")}
FLAG_DEFAULTS = {
    flag: row[1] for row in (*KEY_ROWS.values(), *rows_under("Flag")) for flag in row[0].split(", ")
}
DECLARED_FLAGS = {flag for each in FLAGS.values() for flag in each.flags}


def assert_default(each, text):
    """A default of nothing is described in words."""
    if each.default not in (None, (), {}):
        assert each.reader(text) == each.default


def test_every_flag_and_key_is_documented():
    keys = {key for each in settings_of(EngineConfig) for key in each.keys}
    assert DECLARED_FLAGS | keys | SETTINGS.keys() <= set(re.findall(r"[\w.-]+", PAGE))


def test_every_documented_flag_and_key_exists():
    assert set(re.findall(r"(?<![\w-])--\w[\w-]*", PAGE)) <= DECLARED_FLAGS | {"--config"}
    assert KEY_ROWS.keys() <= KNOWN


@pytest.mark.parametrize("name", sorted(FLAGS.keys() - {s.name for s in settings_of(Topology)}))
def test_a_flags_row_has_its_default(name):
    each = FLAGS[name]
    if not name.endswith("_engine_args"):  # the page opens with these
        assert_default(each, FLAG_DEFAULTS[each.flag])


@pytest.mark.parametrize("each", list(settings_of(EngineConfig)), ids=lambda each: each.name)
def test_a_keys_row_has_its_flag_and_default(each):
    flag, default, _ = KEY_ROWS[each.keys[0]]
    assert flag == ", ".join(each.flags)
    assert_default(each, default)


def test_a_nodes_flags_are_documented():
    words = set(re.findall(r"[\w-]+", (DOCS / "cluster.md").read_text(encoding="utf-8")))
    assert {each.flag for each in settings_of(NodeConfig)} <= words
