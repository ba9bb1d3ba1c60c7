"""Starts Ray's processes without running Python between fork and exec.

After a fork, Python frees what the other threads had stored. If one of those objects owns threads,
as PyAV's do, that waits for ever. So the steps that Ray takes there move to after the exec.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

# Option 1 of prctl asks for a signal when the thread that started us ends. Python ignores SIGPIPE.
_END_WITH_PARENT = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
if os.getppid() == int(sys.argv[1]):
    os.execvp(sys.argv[2], sys.argv[2:])
"""


def spawn(
    command: Sequence[str], *, preexec_fn: object = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Stands in for Ray's `ConsolePopen` on Linux."""
    # The child inherits this, so that a terminal's interrupt reaches only us, and we can drain.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        wrapper = [sys.executable, "-IS", "-c", _END_WITH_PARENT, str(os.getpid())]
        return subprocess.Popen([*wrapper, *command], **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
