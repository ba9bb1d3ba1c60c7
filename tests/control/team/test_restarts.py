"""A server that is started again goes on from where it was."""

import asyncio

import pytest

from dynamo_mm.config.flags import read_deployment
from dynamo_mm.control.adapter_files import AdapterFiles
from dynamo_mm.control.changes import Changes, ModelChange
from dynamo_mm.control.deployment import usual_state_dir
from dynamo_mm.state.store import Store
from tests.control.team.kills import Kills


def test_nothing_is_lost_or_doubled_when_every_process_is_killed(checkpoint, tmp_path):
    counts = Kills(checkpoint("qwen2_5_vl"), checkpoint("llama"), tmp_path).run(2)
    assert counts["kills"] == 2 and all(counts[n] for n in ("streams_cut", "batches_cut", "lines"))


def test_servers_with_other_ports_or_weaker_keys_have_other_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    lines = [{}, {"port": "1"}, {"api_key": "k"}, {"api_keys": "keys.yaml"}]
    folders = {usual_state_dir(read_deployment(flags)) for flags in lines}
    assert [folder.parent for folder in folders] == [tmp_path / "dynamo-mm"] * 4
    assert usual_state_dir(read_deployment({"port": "0"})) is None


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({"log_level": "debug", "api_key": "new"}, {"scale", "adapter", "deployed"}),
        ({"workers": "3"}, {"adapter", "deployed"}),
        ({"max_seq_len": "99"}, {"adapter", "deployed"}),
        ({"served_model_name": "more"}, set()),
        ({"model": "other/model"}, set()),
    ],
)
def test_an_edited_command_wins_and_another_one_leaves_the_changes_alone(tmp_path, flags, kept):
    def found(flags, change=lambda _: None):
        command = read_deployment({"model": "a/b", "served_model_name": "main"} | flags)
        with Store(tmp_path, command.frontend) as store:
            changes = Changes(store, command, on_demand=False)
            change(changes)
            asyncio.run(changes.save())
        adapter = changes.adapters("main", {}).get("sql")
        facts = {
            "scale": changes.of("main").counts == {"aggregated": 2},
            "adapter": adapter and (adapter.config, adapter.weights) == (b"{}", b"weights"),
            "deployed": changes.of("more") == ModelChange({"model": ["c/d"]}),
        }
        return {name for name, is_so in facts.items() if is_so}

    def change(changes):
        changes.of("main").counts = {"aggregated": 2}
        changes.note_adapter("main", "sql", AdapterFiles(b"{}", b"weights"))
        more = read_deployment({"model": "c/d", "served_model_name": "more"})
        changes.note_deployment(more, {"model": ["c/d"]})

    everything = found({}, change)
    assert found(flags) == kept
    assert found({}) == (kept or everything)
