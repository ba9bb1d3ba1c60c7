"""Waiting for a condition, or for a program."""

import time
from contextlib import suppress


def wait_until(condition, seconds=90):
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition did not come true in time"
        # Looking often would take a core from whatever is slow to come.
        time.sleep(min(0.005 + waited / 20, 0.25))
    return value


class Program:
    """A process whose output goes to the file `log`."""

    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    def wait_to_say(self, text, seconds=240):
        with suppress(AssertionError):  # the output says more
            wait_until(lambda: text in self.output or self.process.poll() is not None, seconds)
        assert text in self.output, self.output

    def finish(self, seconds=90):
        return self.process.wait(seconds)
