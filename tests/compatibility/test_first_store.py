"""A state folder that the first version with a store wrote, in the middle of its work."""

import json
import shutil
import time
from pathlib import Path

from dynamo_mm.config.flags import read_deployment
from dynamo_mm.control.changes import Changes
from tests.api.batches.jobs import answers
from tests.api.client import Client, image_part, picture, user
from tests.api.scripted import scripted_server
from tests.support.waiting import wait_until

WRITTEN = Path(__file__).with_name("first_store")
IDS = json.loads((WRITTEN / "ids.json").read_text())


def test_all_of_it_opens_and_its_work_goes_on(checkpoint, own_desks, tmp_path, monkeypatch):
    now, age = time.time, time.time() - IDS["written_at"]
    monkeypatch.setattr(time, "time", lambda: now() - age)  # or it would have expired
    desks = own_desks(shutil.copytree(WRITTEN / "state", tmp_path / "state"))
    changes = Changes(desks.store, read_deployment({"model": "a/b"}), on_demand=False)
    assert changes.of("a/b").counts == {"aggregated": 2}
    assert changes.adapters("a/b", {})["sql"].weights == b"weights"
    assert changes.of("c/d").settings == {"model": ["c/d"]}

    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: k, tenant: red}]")
    with (
        scripted_server(checkpoint("smolvlm"), desks=desks, api_keys=keys) as server,
        Client(server.client.url, "k") as client,
    ):
        responses = client.openai.responses
        assert client.openai.files.content(IDS["file"]).content == b"line\n" * 105_000
        for name in ("ended_batch", "running_batch"):
            bodies = answers(client.openai, client.openai.batches.retrieve(IDS[name]))
            assert [body["choices"][0]["message"]["content"] for body in bodies] == ["ok"] * 2
        wait_until(lambda: responses.retrieve(IDS["background"]).status != "in_progress")
        assert responses.retrieve(IDS["background"]).output_text == "oneok"

        def last_picture():
            return server.backend.generations[-1].prompt.items[0].identifier

        assert responses.retrieve(IDS["response"]).output_text == "ok"
        responses.create(model="", input="And?", previous_response_id=IDS["response"])
        stored = [last_picture()]
        client.chat(user([{"type": "image_url", "uuid": "photo"}]))
        stored.append(last_picture())
        for seed, identifier in enumerate(stored):
            client.chat(user([image_part(picture(seed, (8, 8)))]))
            assert last_picture() == identifier
