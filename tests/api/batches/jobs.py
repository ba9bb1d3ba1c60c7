"""Batches through the official client."""

import json

from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def chat_body(content="Hi", **more):
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **more}


def lines_for(bodies, url=CHAT):
    lines = (
        {"custom_id": f"line-{number}", "method": "POST", "url": url, "body": body}
        for number, body in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def begin(client, bodies, url=CHAT, **more):
    """`bodies` may also be the file's bytes."""
    content = bodies if isinstance(bodies, bytes) else lines_for(bodies, url)
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    terms = {"completion_window": "24h", **more}
    return client.batches.create(input_file_id=file.id, endpoint=url, **terms)


def ended(client, batch):
    return wait_until(lambda: (now := client.batches.retrieve(batch.id)).status in ENDED and now)


def rows(client, file_id):
    content = client.files.content(file_id).content if file_id else b""
    return [json.loads(line) for line in content.splitlines()]


def answers(client, batch):
    """The bodies of a batch in which every line must succeed, in the order of its input."""
    batch = ended(client, batch)
    assert (batch.status, rows(client, batch.error_file_id)) == ("completed", [])
    found = rows(client, batch.output_file_id)
    assert [row["custom_id"] for row in found] == [
        f"line-{number}" for number in range(batch.request_counts.total)
    ]
    return [row["response"]["body"] for row in found]
