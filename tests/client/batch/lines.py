import json


def request(custom_id, text="Hi", **body):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 3} | body
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(line, ensure_ascii=False)


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
