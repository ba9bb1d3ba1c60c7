"""Imports torch once, while Ray starts, and forks each of Ray's worker processes from there.

It runs as a script, in two ways:

    serve LISTENER_FD           the server
    start SOCKET COMMAND...     what Ray runs in place of a worker's command

A child gets that command's arguments, environment and streams, and runs Ray's own script.
"""

import gc
import marshal
import os
import signal
import socket
import sys

_STREAMS = (0, 1, 2)
_REQUEST_SECONDS = 10.0


def _serve(listener: socket.socket) -> None:
    gc.disable()
    # Ray is left out: on import it reads variables that only a worker's command has.
    import torch  # noqa: F401

    # A collection in a child would write to every object, and so copy the pages that they share.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    while True:
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                listener.close()
                _become_worker(connection)
                return


def _become_worker(connection: socket.socket) -> None:
    import runpy

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's whole group
    connection.settimeout(_REQUEST_SECONDS)
    _, streams, _, _ = socket.recv_fds(connection, 1, len(_STREAMS))
    with connection.makefile("rb") as request:
        arguments, environment = marshal.load(request)
    for given, own in zip(streams, _STREAMS, strict=True):
        os.dup2(given, own)
        os.close(given)
    os.environ.update(environment)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def _start(path: str, command: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(path)
        except OSError:  # the server has died, and a slow start is better than none
            os.execv(command[0], command)
        # The command's first script only sets up a runtime environment, and takes --language.
        script = next(i for i, part in enumerate(command) if part.endswith("default_worker.py"))
        arguments = [part for part in command[script:] if not part.startswith("--language=")]
        socket.send_fds(connection, [b"."], _STREAMS)
        connection.sendall(marshal.dumps((arguments, dict(os.environ))))
        # Ray takes this process for the worker, so it lives for as long as that does.
        connection.recv(1)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        _start(sys.argv[2], sys.argv[3:])
