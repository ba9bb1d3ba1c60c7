"""Starting a head, and joining it with and without what that takes."""

import re
import shutil
import stat

import pytest

from tests.control.hosts import tokenless
from tests.control.hosts.network import isolated_network


@pytest.fixture(scope="module")
def network():
    with isolated_network() as network:
        yield network


@pytest.fixture(scope="module")
def head(network):
    """It starts with an empty home, and takes its address from a route that ends at the switch."""
    host = network.add_host()
    host.shell("ip route add default dev eth0")
    program = host.start("dynamo-mm", "head", token=None)
    program.wait_to_say(f"dynamo-mm join {host.ip}:6379")
    host.token = (host.home / ".ray/auth_token").read_text()
    return host


@pytest.fixture(scope="module")
def other(network):
    return network.add_host()


def test_mistakes_get_one_line_that_names_the_cause(head, other):
    good = head.token
    cases = [
        (
            f"join {head.ip}:7000",
            good,
            f"cannot reach a head at {head.ip}:7000: connection refused",
        ),
        (f"join {head.ip}", None, "this host has no token"),
        (f"join {head.ip} --port 7000", "wrong", "refused the token"),
        (f"join ray://{head.ip}:10001", good, "must be HOST or HOST:PORT"),
        (f"join {head.ip} --node-ip {head.ip}", good, "choose another --port or --node-ip"),
        (f"join {head.ip} --labels zone", good, "--labels must be KEY=VALUE"),
        ("head", good, "give --node-ip"),
        (f"serve --ray-address {head.ip}:6379 --port 0", None, "this host has no token"),
        (f"serve --ray-address {head.ip} --port 0", "wrong", "refused the token"),
        (f"serve --ray-address {head.ip} --port 0", good, f"run `dynamo-mm join {head.ip}:6379`"),
    ]
    programs = [other.start("dynamo-mm", *line.split(), token=token) for line, token, _ in cases]
    for program, (*_, cause) in zip(programs, cases, strict=True):
        assert program.finish() == 1
        [line] = re.sub(r"\A[\d: -]+Serving .*\n", "", program.output).splitlines()
        assert cause in line


def test_the_head_itself_refuses_a_client_without_the_token(head, other):
    command = tokenless.client_command(f"{head.ip}:6379")
    assert tokenless.REFUSED in other.run(*command, token=None, **tokenless.ENVIRONMENT)


def test_a_host_joins_with_a_copy_of_the_token_and_opens_only_the_documented_ports(head, other):
    assert stat.S_IMODE((head.home / ".ray/auth_token").stat().st_mode) == 0o600
    shutil.copytree(head.home / ".ray", other.home / ".ray")
    node = other.start("dynamo-mm", "join", head.ip, token=None)
    node.wait_to_say(f"as {other.ip}")
    assert head.listening_ports() == {6379, 6380, 6381, 6382}
    assert other.listening_ports() == {6380, 6381, 6382}
    node.terminate()
    assert node.finish() == 0
    assert other.listening_ports() == set()


def test_a_head_ends_with_its_command_and_passes_on_the_status(other):
    command = ["dynamo-mm", "head", "--node-ip", "127.0.0.1", "--port", 7000]
    program = other.start(*command, "--", "sh", "-c", "ss -Hltn; exit 3")
    assert program.finish() == 3
    listeners = re.findall(r"LISTEN +\d+ +\d+ +(\S+):\d+", program.output)
    assert {address.strip("[]").removeprefix("::ffff:") for address in listeners} == {"127.0.0.1"}
    assert other.listening_ports() == set()
