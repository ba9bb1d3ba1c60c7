"""Hosts on one switch, made of namespaces. Nothing in them has a route out."""

import ctypes
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import Program

TOKEN = "0123456789abcdef" * 4
_CLONE_NEWNET = 0x40000000
# With processes, shared memory and devices of its own, UCX cannot tell it from a real host.
_UNSHARE = ("unshare", "--net", "--pid", "--ipc", "--uts", "--mount-proc", "--kill-child")
_BOOT = (
    "mount -t sysfs sysfs /sys && mount -t tmpfs tmpfs /dev/shm && ip link set lo up "
    "&& echo up && { cat <&0 & wait; }"
)


class HostedProgram(Program):
    def terminate(self, number=signal.SIGTERM):
        [program] = psutil.Process(self.process.pid).children()  # the parent is nsenter
        program.send_signal(number)


class Host:
    def __init__(self, ip=None):
        self.ip = ip
        # Ray's sockets need a short path.
        self.home = Path(tempfile.mkdtemp(prefix="h", dir="/tmp"))
        self._started = []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._keeper = subprocess.Popen([*_UNSHARE, "bash", "-c", _BOOT], text=True, **pipes)
        if (said := self._keeper.stdout.readline().strip()) != "up":
            self.close()
            pytest.skip(f"namespaces are not permitted here: {said}")
        self.pid = psutil.Process(self._keeper.pid).children()[0].pid

    def start(self, *command, token=TOKEN, traced=False, **variables):
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": self.home,
            "TMPDIR": self.home,
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": Path(__file__).parents[3],  # this checkout, whichever is installed
        }
        environment |= ({"RAY_AUTH_TOKEN": token} if token else {}) | variables
        log = self.home / f"{len(self._started)}.log"
        enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--ipc", "--uts", "--mount"]
        if traced and shutil.which("strace"):
            # As a grandchild, the tracer leaves signals and the exit status to the program.
            # It stops a thread at every call until a traced one, and each starts with this other.
            options = "-DD -f --seccomp-bpf -e trace=connect,sendto,sendmmsg,set_robust_list -o"
            command = ["strace", *options.split(), log.with_suffix(".trace"), *command]
        with log.open("w") as file:
            process = subprocess.Popen(
                [*enter, f"--wd={self.home}", *map(str, command)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self._started.append(process)
        return HostedProgram(process, log)

    def run(self, *command, **options):
        program = self.start(*command, **options)
        assert program.finish() == 0, program.output
        return program.output

    def shell(self, script):
        return self.run("sh", "-ec", script)

    def dialled(self):
        """The addresses that traced programs have tried, if only to look up a route or a name."""
        if not (traces := [path.read_text() for path in self.home.glob("*.trace")]):
            pytest.skip("strace is not installed")
        pattern = r'htons\((\d+)\)[^}]*?(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"'
        found = re.findall(pattern, "".join(traces))
        assert "53" not in {port for port, _ in found}, "a name was looked up"
        return {address for _, address in found}

    def listening_ports(self):
        lines = self.run("ss", "-Hltun").splitlines()
        return {int(line.split()[4].rpartition(":")[2]) for line in lines}

    def bytes_received(self, interface="eth0"):
        [link] = json.loads(self.run("ip", "-json", "-stats", "link", "show", interface))
        return link["stats64"]["rx"]["bytes"]

    def threads(self, count=1):
        """A pool whose threads open their sockets on this host."""
        return ThreadPoolExecutor(count, initializer=self._enter)

    def call(self, function, *args, **options):
        with self.threads() as pool:
            return pool.submit(function, *args, **options).result()

    def http(self, server, route, body=None, *, key=None, port=8000):
        """The status and the text of the reply to a route such as "GET /health"."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        with closing(http.client.HTTPConnection(server, port, timeout=180)) as connection:
            self.call(connection.request, *route.split(), body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def close(self):
        """Every process of a namespace ends with its first one."""
        self._keeper.communicate()
        for process in self._started:
            process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def _enter(self):
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


class Network:
    def __init__(self, stack):
        self._stack = stack
        self._hosts = []
        self._switch = self._keep(Host())
        self._switch.shell("ip link add name switch type bridge; ip link set switch up")

    def add_host(self):
        host = self._keep(Host(f"10.77.0.{len(self._hosts) + 1}"))
        self._hosts.append(host)
        port = self._port(host)
        # The switch's own namespace cannot name another one's process.
        pair = f"name {port} netns {self._switch.pid} type veth peer name eth0 netns {host.pid}"
        subprocess.run(
            ["nsenter", "--net", f"--target={host.pid}", "ip", "link", "add", *pair.split()],
            check=True,
        )
        self._switch.shell(f"ip link set {port} master switch up")
        host.shell(f"ip address add {host.ip}/24 dev eth0; ip link set eth0 up")
        return host

    @contextmanager
    def slowed(self, host, rate):
        """Limit what reaches a host."""
        port = self._port(host)
        self._switch.shell(f"tc qdisc add dev {port} root tbf rate {rate} burst 8kb latency 50ms")
        try:
            yield
        finally:
            self._switch.shell(f"tc qdisc del dev {port} root")

    @contextmanager
    def cut(self, *hosts):
        """Silently drop what these hosts send each other. They still reach the rest."""
        script = "; ".join(f"bridge link set dev {self._port(h)} isolated STATE" for h in hosts)
        self._switch.shell(script.replace("STATE", "on"))
        try:
            yield
        finally:
            self._switch.shell(script.replace("STATE", "off"))

    def _port(self, host):
        return f"port{self._hosts.index(host)}"

    def _keep(self, host):
        self._stack.callback(host.close)
        return host


@contextmanager
def isolated_network():
    for program in ("unshare", "nsenter", "ip", "tc", "bridge", "ss"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    with ExitStack() as stack:
        yield Network(stack)
