"""One deployment on three hosts. The tests run in order, and the last one ends it."""

import itertools
import json
import re
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from openai import InternalServerError, OpenAI

from tests.control.hosts.network import isolated_network
from tests.support.asking import ask, question
from tests.support.media import picture
from tests.support.waiting import wait_until

KEY = "the-api-key"
TEXT = "Tell me all about this picture. " * 40
# Each prompt's KV is at least this large, and nothing else that the hosts exchange comes close.
KV_BYTES = 700_000
_salts = map(str, itertools.count())


@pytest.fixture(scope="module")
def cluster(checkpoint):
    with isolated_network() as network, ExitStack() as stack:
        head, prefill, decode = (network.add_host() for _ in range(3))
        # As on a host that faces the internet too.
        decode.shell(
            "ip link add name public type veth peer name outside; ip link set outside up;"
            "ip address add 192.0.2.1/24 dev public; ip link set public up"
        )
        flags = ["--node-ip", head.ip, "--cpus", 0]
        head.start("dynamo-mm", "head", *flags, traced=True).wait_to_say("The head")
        join = ["dynamo-mm", "join", head.ip, "--cpus", 1, "--labels"]
        nodes = {
            name: host.start(*join, f"zone=a,stage={name}", traced=True)
            for name, host in {"prefill": prefill, "decode": decode}.items()
        }
        for node in nodes.values():
            node.wait_to_say("Joined")
        engine = head.home / "engine.yaml"
        engine.write_text("cache_transceiver_config: {backend: NIXL, kv_transfer_timeout_ms: 3000}")
        flags = f"""--ray-address {head.ip} --model {checkpoint("smolvlm")} --dtype float32
            --served-model-name test --host 0.0.0.0 --frontends 2 --extra-engine-args {engine}
            --prefill 1 --decode 1 --labels prefill:stage=prefill decode:stage=decode
            --threads 1 --migration-limit 0"""
        command = ["dynamo-mm", "serve", *flags.split()]
        serve = head.start(*command, traced=True, DYNAMO_MM_API_KEY=KEY)
        serve.wait_to_say("Ready in")
        clients = [
            stack.enter_context(
                OpenAI(base_url=f"http://{host.ip}:8000/v1", api_key=KEY, max_retries=0, timeout=90)
            )
            for host in (head, prefill)
        ]
        yield SimpleNamespace(**locals())
        print(serve.output)


@pytest.fixture(scope="module")
def expected(cluster):
    return answer(cluster)


def answer(cluster, frontend=0, pictures=(0,), **options):
    """A new salt makes the whole prompt's KV travel again."""
    client, messages = cluster.clients[frontend], question(TEXT, *pictures)
    return cluster.head.call(ask, client, messages, salt=next(_salts), **options)


def workers(cluster):
    _, body = cluster.head.http(cluster.head.ip, "GET /workers", key=KEY)
    return {worker["id"]: worker for worker in json.loads(body)["workers"]}


def is_idle(cluster):
    gauges = ("running", "waiting", "leases", "kv_blocks_used")
    return not any(worker[name] for worker in workers(cluster).values() for name in gauges)


def test_roles_run_where_their_labels_say(cluster):
    placed = {name: (each["node"], each["transport"]) for name, each in workers(cluster).items()}
    assert placed == {
        "prefill-0": (cluster.prefill.ip, "nixl"),
        "decode-0": (cluster.decode.ip, "nixl"),
    }


def test_both_frontends_give_the_answer_of_transformers(cluster, expected, oracle):
    parts = [{"type": "image", "image": picture(seed=0)}, {"type": "text", "text": TEXT}]
    prompt, _, logprobs = oracle("smolvlm").generate([{"role": "user", "content": parts}], 8)
    assert expected.usage.prompt_tokens == len(prompt)
    assert expected.logprobs == pytest.approx(logprobs, abs=2e-3)
    assert expected.route["prefill_worker_id"] == "prefill-0"
    answer(cluster, frontend=1).assert_same(expected)


def test_a_response_is_stored_from_another_host_than_the_supervisors(cluster):
    near, far = (client.responses for client in cluster.clients)
    stored = cluster.head.call(far.create, model="test", input="Hi", max_output_tokens=4)
    for responses in (near, far):
        assert cluster.head.call(responses.retrieve, stored.id) == stored


def test_kv_crosses_the_wire(cluster, expected):
    wait_until(lambda: is_idle(cluster))
    counted, carried = workers(cluster)["decode-0"], cluster.decode.bytes_received()
    answer(cluster).assert_same(expected)
    wait_until(lambda: is_idle(cluster))
    kv_bytes = workers(cluster)["decode-0"]["kv_bytes_received"] - counted["kv_bytes_received"]
    assert KV_BYTES < kv_bytes < cluster.decode.bytes_received() - carried


def test_a_worker_listens_only_on_the_address_of_its_node(cluster):
    listeners = [line.split() for line in cluster.decode.run("ss", "-Hltnp").splitlines()]
    addresses = [row[3].rpartition(":") for row in listeners if "Worker" in row[5]]
    ours = [host for host, _, port in addresses if not 6400 <= int(port) <= 6999]
    assert len(ours) >= 2  # the routers' link, and UCX
    assert set(ours) == {cluster.decode.ip}


def test_a_link_cut_mid_transfer_costs_only_time_and_is_used_again_once_healed(cluster, expected):
    network, decode, before = cluster.network, cluster.decode, workers(cluster)
    text_only = answer(cluster, pictures=())
    with cluster.head.threads() as pool, ExitStack() as slowly:
        slowly.enter_context(network.slowed(decode, "2mbit"))
        carried = decode.bytes_received()
        disturbed = pool.submit(answer, cluster, pictures=())
        wait_until(lambda: decode.bytes_received() - carried > KV_BYTES / 8)
        with network.cut(cluster.prefill, decode):
            assert decode.bytes_received() - carried < KV_BYTES
            slowly.close()
            disturbed.result().assert_same(text_only)
            # The decode worker has no vision tower to make up for an embedding.
            with pytest.raises(InternalServerError, match=r"503.*embedding"):
                answer(cluster)
            during = workers(cluster)["decode-0"]
    assert during["prompt_tokens_computed"] > before["decode-0"]["prompt_tokens_computed"] + 1000

    wait_until(lambda: is_idle(cluster))
    healed = workers(cluster)["decode-0"]
    answer(cluster).assert_same(expected)
    wait_until(lambda: is_idle(cluster))
    after = workers(cluster)
    assert after["decode-0"]["kv_bytes_received"] > healed["kv_bytes_received"] + KV_BYTES
    assert [each["pid"] for each in after.values()] == [each["pid"] for each in before.values()]


def test_only_probes_metrics_and_the_static_page_are_open(cluster):
    client, server = cluster.decode, cluster.prefill.ip
    paths = json.loads(client.http(server, "GET /openapi.json", key=KEY)[1])["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    assert {"POST /scale", "POST /v1/chat/completions", "GET /workers"} < set(routes)
    for key in (None, "another-key"):
        opened = {route for route in routes if client.http(server, route, key=key)[0] != 401}
        assert opened - {"GET /"} == {"GET /live", "GET /health", "GET /metrics"}


def test_nothing_dials_beyond_the_cluster(cluster, expected):
    hosts = (cluster.head, cluster.prefill, cluster.decode)
    for host in hosts:
        assert {cluster.head.ip} <= host.dialled() <= {"127.0.0.1", "::1", *(h.ip for h in hosts)}


def test_another_host_needs_the_key_to_see_or_change_the_workers(cluster):
    url = ["--url", f"{cluster.head.ip}:8000"]
    for command in (["status"], ["scale", "--decode", 2]):
        refused = cluster.decode.start("dynamo-mm", *command, *url)
        assert refused.finish() == 1
        assert "needs its API key" in refused.output
    table = cluster.decode.run("dynamo-mm", "scale", "--decode", 1, *url, DYNAMO_MM_API_KEY=KEY)
    assert [line.split()[:3] for line in table.splitlines()[1:]] == [
        ["prefill-0", "ready", cluster.prefill.ip],
        ["decode-0", "ready", cluster.decode.ip],
    ]


def test_serve_may_die_and_the_next_one_adopts_what_runs(cluster, expected):
    head, responses = cluster.head, cluster.clients[1].responses
    asked = {"model": "test", "input": "Hi", "temperature": 0, "extra_body": {"ignore_eos": True}}
    whole = head.call(responses.create, **asked, max_output_tokens=300)
    pids, begun = [each["pid"] for each in workers(cluster).values()], []

    def kill_serve():
        more = {"max_output_tokens": 300, "background": True, "stream": True}
        begun.append(head.call(responses.create, **asked, **more))
        cluster.serve.terminate(signal.SIGKILL)
        cluster.serve.finish()

    assert len(answer(cluster, max_tokens=400, midway=kill_serve).tokens) == 400
    assert head.call(responses.create, **asked, max_output_tokens=1).store is False
    with pytest.raises(InternalServerError, match="supervisor"):
        head.call(responses.create, **asked, max_output_tokens=1, store=True)
    cluster.serve = head.start(*cluster.command, DYNAMO_MM_API_KEY=KEY)
    while "Ready in" not in cluster.serve.output:
        assert cluster.serve.process.poll() is None, cluster.serve.output
        assert head.http(head.ip, "GET /health")[0] == 200
        answer(cluster, frontend=1).assert_same(expected)
    assert cluster.serve.output.count("is adopted") == 4
    assert [each["pid"] for each in workers(cluster).values()] == pids
    assert head.call(responses.retrieve, whole.id) == whole
    events = list(begun[0])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.output_text == whole.output_text
    cluster.serve.wait_to_say(head.call(responses.create, **asked, max_output_tokens=1).id)


def test_a_node_that_stops_finishes_its_streams_and_its_frontend_moves(cluster, expected):
    """The frontend's host is the prefill worker's, which has no other place to go."""
    node = cluster.nodes["prefill"]
    streamed = answer(cluster, frontend=1, max_tokens=400, midway=node.terminate)
    assert len(streamed.tokens) == 400
    assert streamed.tokens[:8] == expected.tokens
    assert node.finish() == 0
    cluster.serve.wait_to_say(f"frontend-1 is ready: http://{cluster.decode.ip}:8000")
    assert "is dead" not in cluster.serve.output
    assert workers(cluster)["prefill-0"]["state"] == "starting"

    def actors():
        return re.findall(r"ray::(?:Frontend|Worker)", cluster.decode.run("ps", "-eo", "args"))

    assert len(actors()) == 2
    cluster.serve.terminate()
    assert cluster.serve.finish() == 0
    wait_until(lambda: not actors())
