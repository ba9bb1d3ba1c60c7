"""Start-up, memory and faults: `python -m tests.control.serving.measure MODEL [SERVE FLAGS...]`.

Faults are timed where a second worker can take over.
"""

import sys
import time
from itertools import pairwise

import psutil

from tests.support.asking import ask, open_stream, question
from tests.support.server import PROGRAM, running


def longest_gap(server, harm):
    times = []
    with open_stream(server.client, question("Tell a long story.", 1), 100) as stream:
        for _ in stream:
            times.append(time.perf_counter())
            if len(times) == 50:
                (busy,) = [worker for worker in server.workers() if worker["running"]]
                harm(psutil.Process(busy["pid"]))
    server.wait_all_ready(without=[busy["pid"]])
    return max(after - before for before, after in pairwise(times))


def main(model, *flags):
    started = time.perf_counter()
    fixed = ["--served-model-name", "test", "--port", 0]
    with running([PROGRAM, "serve", "--model", model, *fixed, *flags]) as server:
        print(f"Ready in {time.perf_counter() - started:.1f} s")
        for picture in range(3):
            ask(server.client, question("What is this?", picture), 32)
        used = sum(process.memory_full_info().pss for process in server.processes())
        print(f"{used / 1e9:.2f} GB in use", flush=True)
        if len(server.workers("decode") + server.workers("aggregated")) > 1:
            for harm in (psutil.Process.kill, psutil.Process.suspend):
                print(f"{harm.__name__}: the stream pauses for {longest_gap(server, harm):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
