"""A team's server on real Ray: two models, an adapter, keys and two frontends."""

import re
from contextlib import ExitStack, contextmanager

import openai
import psutil
import yaml

from tests.api.client import Client
from tests.support.lora import write_adapter
from tests.support.server import PROGRAM, START_SECONDS, running
from tests.support.waiting import wait_until

TENANTS = ("red", "green", "blue")
ADMIN = "sk-ops"
ENGINE = {"dtype": "float32", "threads": 1, "max-num-tokens": 64, "kv-cache-memory-bytes": "16M"}
# Small caches fill early, so that any later growth is a leak.
SMALL = {"mm-processor-cache-gb": 0.004, "embedding-cache-gb": 0.008, "worker-silence-timeout": 5}


class Stage:
    def __init__(self, server, stack, vision, text, folder):
        self.server, self.vision, self.text, self.folder = server, vision, text, folder
        self.urls = [self._started(number)[-1][1] for number in range(2)]
        self.admin = stack.enter_context(Client(self.urls[1], ADMIN))
        self.clients = {
            (tenant, number): stack.enter_context(
                openai.OpenAI(base_url=f"{url}/v1", api_key=tenant, max_retries=0, timeout=180)
            )
            for tenant in TENANTS
            for number, url in enumerate(self.urls)
        }

    def order(self, method, path, body=None):
        return self.admin.raw(path, body, {"X-Api-Key": ADMIN}, method)

    def workers(self, model=None):
        rows = self.order("GET", "/workers").json()["workers"]
        return [row for row in rows if model in (None, row["model"])]

    def frontend(self, number):
        port = int(self.urls[number].rpartition(":")[2])

        def listening():
            found = (c for c in psutil.net_connections() if c.status == "LISTEN")
            return next((c.pid for c in found if c.laddr.port == port), None)

        return psutil.Process(wait_until(listening, START_SECONDS))

    def wait_ready(self, without=()):
        def is_ready():
            return all(w["state"] == "ready" and w["pid"] not in without for w in self.workers())

        wait_until(is_ready, START_SECONDS)
        wait_until(lambda: self.frontend(0).pid not in without, START_SECONDS)

    def _started(self, number):
        return re.findall(rf"(frontend-{number})\b.*?(http://[\d.:]+\d)", self.server.output)


@contextmanager
def team_server(vision, text, folder):
    for seed, name in enumerate(("tuned", "spare")):
        write_adapter(vision, folder / "adapters" / name, seed, "every linear layer")
    keys = [{"key": name, "tenant": name, "weight": n + 1} for n, name in enumerate(TENANTS)]
    keys.append({"key": ADMIN, "tenant": "ops", "admin": True})
    (folder / "keys.yaml").write_text(yaml.safe_dump({"keys": keys}))
    lora = {"lora-modules": f"tuned={folder}/adapters/tuned", "allowed-lora-path": "adapters"}
    models = [
        {"model": str(vision), "served-model-name": "vision", "prefill": 1, "decode": 2} | lora,
        {"model": str(text), "served-model-name": "text"},
    ]
    settings = {"api-keys": "keys.yaml", "frontends": 2, "port": 0, "response-store-mb": 4}
    settings["models"] = [model | ENGINE | SMALL for model in models]
    (folder / "server.yaml").write_text(yaml.safe_dump(settings))
    with ExitStack() as stack:
        server = stack.enter_context(running([PROGRAM, "serve", "--config", "server.yaml"], folder))
        yield Stage(server, stack, vision, text, folder)
