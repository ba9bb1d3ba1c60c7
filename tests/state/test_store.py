"""The folder of a server's state: what it keeps, what it gives back, and what it refuses."""

import asyncio
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.state import opening, store
from dynamo_mm.state.store import Store
from tests.support.waiting import wait_until

CONFIG = FrontendConfig("tiny")
SMALL, LARGE = (random.Random(size).randbytes(size) for size in (30_000, 2 * MB))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_TIDY_SECONDS", 0.02)
    return tmp_path / "a state?"


def put(opened, key, *parts, seconds=None):
    def work(db):
        db.add(key, "file", Standing(), seconds)
        for name, data in enumerate(parts):
            db.attach(key, str(name), data)

    opened.run_now(work)


def parts(opened, key):
    return opened.run_now(lambda db: [db.read(key, name) for name in db.names(key)])


def contents(folder):
    found = {}
    for path in folder.rglob("*"):
        try:
            found[path] = path.read_bytes() if path.is_file() and path.name != "ballast" else b""
        except FileNotFoundError:
            return contents(folder)
    return found


def run_script(text, *arguments, before=()):
    start = "from pathlib import Path\nimport os, sys\nfrom tests.state.test_store import *\n"
    command = [*before, sys.executable, "-c", start + text, *map(str, arguments)]
    return subprocess.run(command, timeout=120, check=False).returncode


def killed_after_writing(folder):
    script = """
with Store(Path(sys.argv[1]), CONFIG) as opened:
    put(opened, "a", SMALL, LARGE)
    opened.spool().append(b"half")
    die = lambda: os.kill(os.getpid(), 9)
    opened.run_now(lambda db: (db.attach("a", "2", LARGE[1:]), db.remove("a"), die()))
"""
    assert run_script(script, folder) == -9


def test_a_kill_keeps_what_was_committed_and_nothing_else(folder):
    killed_after_writing(folder)
    with Store(folder, CONFIG) as opened:
        assert parts(opened, "a") == [SMALL, LARGE]
    assert [path.read_bytes() for path in (folder / "files").iterdir()] == [LARGE]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_what_is_deleted_or_expired_leaves_the_disk(folder):
    def holds(data):
        pieces = data[100:164], data[15_000:15_064], data[-64:]
        return any(piece in held for held in contents(folder).values() for piece in pieces)

    with Store(folder, CONFIG) as opened:
        put(opened, "deleted", SMALL, LARGE)
        put(opened, "twin", LARGE, b"short secret")
        put(opened, "kept", b"other")
        assert holds(SMALL)
        opened.run_now(lambda db: db.remove("deleted"))
        wait_until(lambda: not holds(SMALL))
        assert parts(opened, "twin") == [LARGE, b"short secret"]
        opened.run_now(lambda db: db.expire_in("twin", 0))
        wait_until(lambda: not holds(LARGE))
        wait_until(lambda: not any(b"short secret" in each for each in contents(folder).values()))
        assert parts(opened, "kept") == [b"other"]


def test_the_size_limit_refuses_new_work_until_some_is_deleted(folder):
    async def upload(key, data):
        spool = opened.spool()
        try:
            for start in range(0, len(data), MB):
                await spool.write(data[start : start + MB])
            await opened.run(
                lambda db: (db.add(key, "file", Standing()), db.attach(key, "", spool))
            )
        finally:
            spool.discard()

    with Store(folder, FrontendConfig("tiny", state_size_gb=5 / 1024)) as opened:
        asyncio.run(upload("a", LARGE))
        with pytest.raises(RequestError, match="state-size-gb") as caught:
            asyncio.run(upload("b", LARGE[::-1]))
        assert caught.value.status == 507 and parts(opened, "a") == [LARGE]
        opened.run_now(lambda db: db.remove("a"))
        asyncio.run(upload("b", LARGE[::-1]))
        assert [path.read_bytes() for path in (folder / "files").iterdir()] == [LARGE[::-1]]


def fill_the_disk(disk):
    with Store(disk / "state", CONFIG) as opened:
        put(opened, "kept", SMALL, LARGE)
        put(opened, "spare", SMALL[1:])
        wait_until((disk / "state" / "ballast").exists)
        with pytest.raises(RequestError, match="disk is full"):
            put(opened, "too large", bytes(200 * MB))
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(200 * MB))
        with pytest.raises(RequestError, match="disk is full"):
            put(opened, "new", b"a")
        assert parts(opened, "kept") == [SMALL, LARGE]
    with pytest.raises(OSError, match="No space"):
        (disk / "the rest").write_bytes(bytes(200 * MB))
    with Store(disk / "state", CONFIG) as opened:
        assert parts(opened, "kept") == [SMALL, LARGE]
        (disk / "filler").unlink()
        put(opened, "new", b"a")
        wait_until((disk / "state" / "ballast").exists)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(200 * MB))
        wait_until(lambda: not (disk / "state" / "ballast").exists())
        opened.run_now(lambda db: db.remove("spare"))
        assert parts(opened, "too large") == parts(opened, "spare") == []


def test_a_full_disk_refuses_new_work_and_harms_nothing(tmp_path):
    mount = f'mount -t tmpfs -o size=100m tmpfs "{tmp_path}" && exec "$@"'
    small_disk = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if sys.platform != "linux" or subprocess.run([*small_disk, "true"], check=False).returncode:
        pytest.skip("needs permission to create namespaces")
    assert run_script("fill_the_disk(Path(sys.argv[1]))", tmp_path, before=small_disk) == 0


def overwrite(path, start):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 8192)


def from_the_future(folder):
    with closing(sqlite3.connect(folder / "state.db")) as connection:
        connection.execute("PRAGMA user_version = 1000")


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda folder: overwrite(folder / "state.db", 0), "damaged"),
        (lambda folder: overwrite(folder / "state.db", 8192), "damaged"),
        (lambda folder: (folder / "state.db").write_bytes(b""), "damaged: state.db is empty"),
        (lambda folder: (folder / "state.db").unlink(), "damaged: state.db is missing"),
        (lambda folder: next((folder / "files").iterdir()).unlink(), "damaged: files/.* missing"),
        (lambda folder: next((folder / "files").iterdir()).write_text("a"), "wrong size"),
        (from_the_future, "a newer dynamo-mm"),
    ],
)
def test_a_damaged_or_newer_store_is_refused_and_left_as_it_is(folder, harm, words):
    with Store(folder, CONFIG) as opened:
        put(opened, "a", SMALL, LARGE)
    harm(folder)
    before = contents(folder)
    with pytest.raises(StartupError, match=words), Store(folder, CONFIG):
        pass
    assert contents(folder) == before


def test_a_refusal_leaves_the_log_of_a_killed_server_too(folder):
    killed_after_writing(folder)
    for file in (folder / "files").iterdir():
        file.unlink()
    before = contents(folder)
    with pytest.raises(StartupError, match="damaged"), Store(folder, CONFIG):
        pass
    assert contents(folder) == before


def test_a_folder_serves_one_server_and_nothing_else(folder):
    with Store(folder, CONFIG), pytest.raises(StartupError, match="another server"):
        Store(folder, CONFIG).__enter__()
    before = contents(folder.parent)
    with pytest.raises(StartupError, match="holds other files"):
        Store(folder.parent, CONFIG).__enter__()
    with pytest.raises(StartupError, match="cannot keep"):
        Store(folder / "state.db" / "below", CONFIG).__enter__()
    assert contents(folder.parent) == before


def test_a_migration_is_applied_whole_or_not_at_all(folder, monkeypatch):
    with Store(folder, CONFIG) as opened:
        put(opened, "a", SMALL)
    now, later = opening.MIGRATIONS, "CREATE TABLE later (id); INSERT INTO later VALUES (1)"
    monkeypatch.setattr(opening, "MIGRATIONS", [*now, f"{later}; SELECT no_such_thing"])
    with pytest.raises(StartupError, match="no_such_thing"):
        Store(folder, CONFIG).__enter__()
    monkeypatch.setattr(opening, "MIGRATIONS", [*now, later])
    with Store(folder, CONFIG) as opened:
        assert opened.run_now(lambda db: db.value("SELECT count(*) FROM later")) == 1
        assert parts(opened, "a") == [SMALL]
