"""`status` and `scale` on one E/P/D deployment, which runs on the cluster that `serve` starts."""

import os
import pty
import re
import select
import signal
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

import psutil
import pytest

from dynamo_mm.cli.main import main
from tests.control.hosts import tokenless
from tests.control.scaling.load import busy
from tests.support.asking import ask, question
from tests.support.server import PROGRAM, running, serve_command
from tests.support.waiting import wait_until

FIRST = ["encode-0", "prefill-0", "decode-0"]
ADDED = {"encode-1", "prefill-1", "decode-1"}
LONG_ANSWER = 1000


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    flags = "--encode 1 --prefill 1 --decode 1 --router-mode round-robin --drain-timeout 200"
    command = serve_command(checkpoint("smolvlm"), *flags.split(), "--threads", 1)
    with running(command, HOME=(home := tmp_path_factory.mktemp("home"))) as server:
        server.home = home
        yield server


@pytest.fixture
def run(server, capsys):
    def run(line):
        status = main([*line.split(), "--url", server.url])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


def describe(server, picture, max_tokens=8, **options):
    """The salt sends it through all three roles."""
    messages = question("What is this?", picture)
    return ask(server.client, messages, max_tokens, salt=uuid.uuid4().hex, **options)


def start_long_answer(server, pool):
    started = threading.Event()
    stream = pool.submit(describe, server, 0, LONG_ANSWER, midway=started.set)
    wait_until(lambda: started.is_set() or stream.done())
    return stream


def rows(table):
    table = table.partition("\n\n")[0]  # the settings follow
    heading, *lines = (re.split(r"  +", line.strip()) for line in table.splitlines())
    return {cells[0]: dict(zip(heading, cells, strict=True)) for cells in lines}


def test_status_shows_each_workers_figures(server, run):
    describe(server, 0, max_tokens=11)
    wait_until(lambda: server.by_id()["decode-0"]["generated_tokens"] == 11)
    status, printed = run("status")
    table = rows(printed)
    assert (status, list(table)) == (0, FIRST)
    assert {(row["STATE"], row["TRANSFER"]) for row in table.values()} == {("ready", "nixl")}
    assert table["decode-0"]["TOKENS"] == "11"
    assert all(server.by_id()[worker]["busy_seconds"] > 0 for worker in table)
    assert re.fullmatch(r"\d+\.\ds", table["decode-0"]["BUSY"])
    assert int(table["encode-0"]["TILES"]) == server.by_id()["encode-0"]["tiles_encoded"] > 0


def test_status_in_a_terminal_follows_the_load_until_it_is_interrupted(server):
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(pattern):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return re.search(pattern, screen)

    command = ["env", "--default-signal=INT", PROGRAM, "status", "--url", server.url]
    process = subprocess.Popen(
        command,
        stdout=theirs,
        env=os.environ | {"COLUMNS": "150", "LINES": "20"},
    )
    try:
        wait_until(lambda: shows(rb"Ready: 1 of 1 encode(?s:.*)TOKENS/S"))
        with busy(1, lambda _: describe(server, 0), pause=0.1):
            wait_until(lambda: shows(rb"decode-0 [^\n]* [1-9]\d* +\d+%\x1b\[K"))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert shows(rb"\x1b\[\?1049l\Z"), "the usual screen is not back"
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("scale", "give a count"),
        ("scale --decode many", "--decode must be"),
        ("scale --prefill 2 --decode 0", "at least one decode worker"),
        ("scale --workers 2", "no aggregated workers"),
    ],
)
def test_a_mistake_changes_nothing(server, run, line, cause):
    status, printed = run(line)
    assert status == 1
    assert cause in printed
    assert list(server.by_id()) == FIRST


def test_every_role_grows_and_shrinks_under_load_and_no_request_notices(server, run):
    expected = [describe(server, picture) for picture in range(2)]

    def used(results):
        routes = [answer.route for _, answer in list(results)]
        names = {route[f"{role}_worker_id"] for route in routes for role in ("prefill", "decode")}
        return names.union(*(route["encode_worker_ids"] for route in routes))

    def load():
        return busy(2, lambda picture: (picture, describe(server, picture)), pause=0.3)

    with load() as growing:
        status, printed = run("scale --encode 2 --prefill 2 --decode 2")
        assert (status, set(rows(printed))) == (0, {*FIRST, *ADDED})
        wait_until(lambda: used(growing) >= ADDED)
    leaving = [psutil.Process(server.by_id()[name]["pid"]) for name in ADDED]

    with ThreadPoolExecutor(3) as pool:
        # With no other request between them, round-robin gives each decode worker one.
        streams = [start_long_answer(server, pool) for _ in range(2)]
        with load() as shrinking:
            scaling = pool.submit(run, "scale --encode 1 --prefill 1 --decode 1")
            wait_until(
                lambda: "draining" in [row["state"] for row in server.workers("decode")],
            )
            running_at_the_drain = [stream for stream in streams if not stream.done()]
            status, printed = scaling.result()
    assert (status, list(rows(printed))) == (0, FIRST)

    assert "decode-1" in {each.result().route["decode_worker_id"] for each in running_at_the_drain}
    for answer in (stream.result() for stream in streams):
        assert (len(answer.tokens), answer.timing["migrations"]) == (LONG_ANSWER, 0)
        assert answer.tokens[:8] == expected[0].tokens
    for picture, answer in growing + shrinking:
        answer.assert_same(expected[picture])
        assert answer.timing["migrations"] == 0
    wait_until(lambda: not any(each.is_running() for each in leaving))


def test_the_private_cluster_takes_no_jobs_and_no_client_without_its_token(server):
    assert (server.home / ".ray/auth_token").exists()
    listeners = {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port): process.name()
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert {ip for ip, _ in listeners} == {"127.0.0.1"}
    for (ip, port), name in listeners.items():
        if not name.startswith("ray::"):  # those are our actors
            assert jobs_status(ip, port) in (None, 401, 403, 404)

    [port] = [port for (_, port), name in listeners.items() if name == "gcs_server"]
    command = tokenless.client_command(f"127.0.0.1:{port}")
    client = subprocess.run(command, env=tokenless.ENVIRONMENT, capture_output=True, timeout=90)
    assert tokenless.REFUSED in client.stdout.decode()


def test_actors_run_at_the_servers_priority(server):
    pids = [server.process.pid, *(worker["pid"] for worker in server.by_id().values())]
    assert len({psutil.Process(pid).nice() for pid in pids}) == 1


def jobs_status(ip, port):
    """None where it does not speak HTTP/1."""
    connection = HTTPConnection(ip, port, timeout=30)
    with closing(connection), suppress(HTTPException, ConnectionError):
        connection.request("GET", "/api/jobs/")
        return connection.getresponse().status
