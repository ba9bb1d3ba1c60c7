"""The disk and other workers' caches, on real Ray and real weights."""

from tests.support.asking import ask, question
from tests.support.server import running, serve_command

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
ASKED = question("Say what this is, and why. " * 30, 1)


def test_a_worker_borrows_from_its_neighbour_and_a_new_server_starts_warm(tmp_path):
    def serve(*flags):
        small = "--dtype", "bfloat16", "--image-budget", "auto"
        return running(serve_command(MODEL, *small, "--disk-cache-dir", tmp_path, *flags))

    with serve() as server:
        first = ask(server.client, ASKED)
    with serve() as server:
        from_disk = ask(server.client, ASKED)
        server.wait_drained()
        assert not server.workers()[0]["tiles_encoded"]
    with serve("--disk-cache-gb", "0", "--workers", "2", "--router-mode", "round-robin") as server:
        cold, from_peer = (ask(server.client, ASKED) for _ in range(2))
        server.wait_drained()
    assert not (first.timing["cached_tokens"] or cold.timing["cached_tokens"])
    for answer, tier in ((from_disk, "disk"), (from_peer, "peer")):
        assert (answer.tokens, answer.logprobs) == (first.tokens, first.logprobs)
        assert answer.timing[f"cached_tokens_{tier}"] == (first.usage.prompt_tokens - 1) // 32 * 32
        assert answer.timing[f"cached_tiles_{tier}"] == answer.timing["cached_tiles"] > 0
