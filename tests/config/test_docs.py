"""The manual says what the settings declare, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from dynamo_mm.cli.main import main
from dynamo_mm.config.api_keys import read_api_keys
from dynamo_mm.config.engine_keys import SETTINGS
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.models import read_files, read_server
from dynamo_mm.config.node import NodeConfig
from dynamo_mm.config.setting import settings_of
from dynamo_mm.errors import StartupError
from tests.config import settings_page

ROOT = Path(__file__).parents[2]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_page_of_settings_is_current():
    assert read("docs/settings.md") == settings_page.page()


def test_every_flag_and_key_is_documented_and_every_documented_flag_exists():
    text = read("docs/settings.md") + read("docs/configuration.md")
    declared = {flag for each in FLAGS.values() for flag in each.flags}
    assert SETTINGS.keys() <= set(re.findall(r"[\w.-]+", text))
    assert set(re.findall(r"(?<![\w-])--\w[\w-]*", text)) == declared | {"--config"}


def test_a_nodes_flags_are_documented():
    words = set(re.findall(r"[\w-]+", read("docs/cluster.md")))
    assert {each.flag for each in settings_of(NodeConfig)} <= words


def test_the_teams_example_is_closed_until_its_commands_make_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server, keys = re.findall(r"```yaml\n(.*?)```", read("docs/team.md"), re.DOTALL)
    Path("server.yaml").write_text(server)
    Path("pasted.yaml").write_text(keys)
    with pytest.raises(StartupError, match="sha256 must be"):
        read_api_keys(Path("pasted.yaml"))
    for command in re.findall(r"^dynamo-mm (key [\w -]+)", read("docs/team.md"), re.MULTILINE):
        assert main(command.split()) == 0
    config = read_server(*read_files([Path("server.yaml")], []))
    assert [model.name for model in config.models] == ["vision", "search"]
    assert [key.admin for key in read_api_keys(Path("keys.yaml")).values()] == [True, False]
    assert "host" not in server


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", read(target).lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles}, path
