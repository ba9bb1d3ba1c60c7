"""Tells a stopped worker from one that is silent because it is busy."""

import asyncio
import subprocess

import psutil
import pytest

from dynamo_mm.protocol.link import listen
from dynamo_mm.protocol.messages import Report
from dynamo_mm.protocol.status import EngineInfo, Member, WorkerAddress, WorkerStatus
from dynamo_mm.router.connections import WorkerConnections
from tests.support.waiting import wait_until


async def beats_until_lost(pid):
    async def greet_and_fall_silent(link):
        link.send(Report(()))
        while True:
            await link.receive()

    listener, address = await listen("127.0.0.1", greet_and_fall_silent)
    endpoint = WorkerAddress(*address, EngineInfo((), 8, 1, False, False, "", ""))
    changed = asyncio.Event()
    connections = WorkerConnections(changed.set)
    connections.set_members([Member(WorkerStatus("w", "decode", "ready", pid=pid), endpoint)])
    changed.clear()
    await changed.wait()
    (peer,) = connections.serving["decode"]
    beats = 0
    while not peer.link._writer.is_closing():
        connections.beat(10)
        beats += 1
    await connections.close()
    listener.close()
    return beats


@pytest.mark.parametrize(("state", "beats"), [("stopped", 2), ("running", 11), ("sleeping", 11)])
def test_only_a_stopped_worker_is_given_up_early(state, beats):
    script = {"stopped": "kill -STOP $$", "running": "while :; do :; done", "sleeping": "read _"}
    with subprocess.Popen(["sh", "-c", script[state]], stdin=subprocess.PIPE) as worker:
        try:
            wait_until(lambda: psutil.Process(worker.pid).status() == state)
            assert asyncio.run(beats_until_lost(worker.pid)) == beats
        finally:
            worker.kill()
