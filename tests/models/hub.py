"""A mirror of the Hugging Face Hub on loopback, which serves files, and a listing only if told."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "some/model"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in files}
    # Nemotron's tiny checkpoint keeps its oracle's copy in that folder.
    return {name: path.read_bytes() for name, path in named.items() if "native/" not in name}


class Hub(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.asked = []  # file names, and the whole path of any other request
        self.forbidden = set()
        self.names_errors = True  # as the Hub does, and a plain file server does not
        self.lists = False
        self.after_request = lambda name: None

    def publish(self, folder, branch="main"):
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = contents(folder)
        self.branches[branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        found = re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", self.path)
        revision, name = found.groups() if found else ("", self.path)
        hub.asked.append(name)
        commit = hub.branches.get(revision, revision)
        content = hub.commits.get(commit, {}).get(name)
        if hub.lists and f"/{NAME}/tree/" in name:
            listed = hub.commits[hub.branches["main"]]
            entries = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in listed]
            content = json.dumps(entries).encode()
        hub.after_request(name)
        self.send_response(403 if name in hub.forbidden else 404 if content is None else 200)
        if content is not None:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        elif hub.names_errors:
            code = "EntryNotFound" if commit in hub.commits else "RevisionNotFound"
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
