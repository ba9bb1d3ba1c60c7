from pathlib import Path

import pytest

from tests.support.server import PROGRAM, running

CHECKOUT = Path(__file__).parents[3]


@pytest.fixture(scope="package")
def default_server():
    """`make serve`, in float32 so that its answers can be held to transformers'."""
    flags = "--port 0 --dtype float32 --disaggregation-strategy prefill_first --enable-mm-embeds"
    make = ["make", "--old-file=.venv/installed", "serve", f"BIN={PROGRAM.parent}", f"ARGS={flags}"]
    with running(make, cwd=CHECKOUT) as server:
        yield server
