"""The disk cache's folder: damage, the cap, expiry, privacy and deaths."""

import os
import random
import resource
import shutil
import subprocess
import sys
import time

import pytest

from dynamo_mm.cli.main import main
from dynamo_mm.engine.tiers.folder import PageFolder
from tests.support.waiting import wait_until

SIZE, HOUR = 8000, 3600
ON_DISK = 8192


def name(number):
    return f"{'a' * 32}-{number:064x}"


def content(number):
    return random.Random(number).randbytes(SIZE)


def save(folder, number):
    return folder.save(name(number), [content(number)], lambda: True)


def load(folder, number):
    halves = bytearray(SIZE // 2), bytearray(SIZE // 2)
    return b"".join(halves) if folder.load(name(number), halves) else None


def held(folder):
    return [int(file.name[33:], 16) for file in folder.files()]


def listed(folder):
    return sorted(path.name for path in folder.path.iterdir())


def age(folder, number, seconds):
    os.utime(folder.path / name(number), (time.time() - seconds,) * 2)


@pytest.fixture
def folder(tmp_path):
    return PageFolder(tmp_path, 10 * ON_DISK, HOUR)


DAMAGE = {
    "cut": lambda whole, other: whole[:-1],
    "empty": lambda whole, other: b"",
    "longer": lambda whole, other: whole + b"\0",
    "torn": lambda whole, other: whole[:4096] + bytes(len(whole) - 4096),
    "one bit": lambda whole, other: bytes([whole[0] ^ 1]) + whole[1:],
    "another page": lambda whole, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_once_and_can_be_written_again(folder, damage):
    assert save(folder, 1) and save(folder, 2) and load(folder, 1) == content(1)
    first, second = (folder.path / name(number) for number in (1, 2))
    first.write_bytes(DAMAGE[damage](first.read_bytes(), second.read_bytes()))
    assert load(folder, 1) is None
    assert not folder.holds(name(1))
    assert save(folder, 1) and load(folder, 1) == content(1)


def test_a_page_that_changed_while_it_was_written_is_not_kept(folder):
    assert not folder.save(name(1), [content(1)], lambda: False)
    assert listed(folder) == ["used"]


def test_what_was_used_longest_ago_goes_first_and_never_the_newcomer(folder, tmp_path):
    for number in range(10):
        save(folder, number)
        age(folder, number, 100 - number)
    assert folder.renew(name(0))
    # Another process, or a later start, goes by the same count.
    assert save(PageFolder(tmp_path, 10 * ON_DISK, HOUR), 10)
    assert sorted(held(folder)) == [0, *range(3, 11)]
    assert not folder.save(name(11), [bytes(10 * ON_DISK)], lambda: True)
    assert len(held(folder)) == 9


@pytest.mark.parametrize("count", [b"", b"nonsense"])
def test_a_lost_count_is_made_again(folder, count):
    for number in range(30):
        save(folder, number)
        (folder.path / "used").write_bytes(count)
        assert len(held(folder)) <= 10


def test_a_smaller_cap_and_expiry_apply_at_once_and_spare_other_files(folder, tmp_path):
    for number in range(6):
        save(folder, number)
        age(folder, number, HOUR + 1 if number == 5 else 100 - number)
    (folder.path / "notes.txt").touch()
    assert not folder.holds(name(5))
    folder.tidy()
    assert held(folder) == [0, 1, 2, 3, 4]
    PageFolder(tmp_path, 2 * ON_DISK, HOUR).tidy()
    assert held(folder) == [3, 4]
    folder.clear()
    assert listed(folder) == ["notes.txt", "used"]


@pytest.mark.parametrize(("cap", "share"), [(None, 0.1), (1 << 50, 0.9)])
def test_the_cap_follows_the_free_space(tmp_path, monkeypatch, cap, share):
    usage = shutil.disk_usage(tmp_path)._replace(free=9000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert PageFolder(tmp_path, cap, HOUR).capacity(1000) == 10_000 * share


def test_only_its_owner_can_read_it_even_after_it_was_deleted(folder):
    mask = os.umask(0)
    try:
        folder.path.mkdir(0o777)
        for _ in range(2):
            assert folder.identity() and save(folder, 1)
            assert folder.path.stat().st_mode & 0o777 == 0o700
            assert {path.stat().st_mode & 0o777 for path in folder.path.iterdir()} == {0o600}
            shutil.rmtree(folder.path)
            assert load(folder, 1) is None
    finally:
        os.umask(mask)


def test_another_users_folder_is_refused(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"):
        folder.identity()


def test_a_write_that_finds_no_room_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(folder, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listed(folder) == ["used"]
    assert save(folder, 1)


WRITER = f"""
import itertools, pathlib, random, sys
from dynamo_mm.engine.tiers.folder import PageFolder
folder = PageFolder(pathlib.Path(sys.argv[1]), {10 * ON_DISK}, {HOUR})
for n in itertools.count(int(sys.argv[2])):
    folder.save("a" * 32 + f"-{{n:064x}}", [random.Random(n).randbytes({SIZE})], lambda: True)
"""


def test_writers_that_are_killed_at_any_moment_leave_it_whole_and_within_its_cap(folder, tmp_path):
    folder.tidy()
    for first in range(0, 12 << 20, 2 << 20):
        command = [sys.executable, "-c", WRITER, tmp_path]
        writers = [subprocess.Popen([*command, str(n)]) for n in (first, first + (1 << 20))]
        try:
            wait_until(lambda first=first: max(held(folder), default=0) > first + (1 << 20) + 20)
        finally:
            for writer in writers:
                writer.kill()
                writer.wait()
        sizes = [path.stat().st_size for path in folder.path.iterdir() if path.name != "used"]
        assert sum(sizes) <= 10 * ON_DISK and len(sizes) <= 10
        assert all(load(folder, number) == content(number) for number in held(folder))
    assert save(folder, 0)


def test_the_command_shows_and_clears_it(folder, tmp_path, capsys):
    def said(*words):
        assert main(["cache", *words, "--disk-cache-dir", str(tmp_path)]) == 0
        return capsys.readouterr().out

    assert "is empty" in said() and "is empty" in said("clear") and not folder.path.exists()
    assert save(folder, 1) and save(folder, 2)
    assert f"{folder.path} holds 2 pages" in said()
    assert "Removed 2 pages" in said("clear")
    assert "is empty" in said()
