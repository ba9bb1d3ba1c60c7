"""Stores and loans on the echo model, where one wrong page changes every later token."""

import random
import shutil
import threading

import pytest

from dynamo_mm.engine.pacer import Pacer
from dynamo_mm.engine.tiers import fetcher
from dynamo_mm.engine.tiers.folder import PageFolder
from dynamo_mm.engine.tiers.source import Page, ReadRate
from dynamo_mm.engine.tiers.stores import DiskStore, HostStore
from dynamo_mm.protocol.blocks import BlockHashes
from dynamo_mm.protocol.messages import Cancel, Compute, Lend, NeedAssets, Offer, Started
from dynamo_mm.protocol.request import Generate, Sampling
from dynamo_mm.transfer.interface import EMBEDDINGS, LateTransport, cache_region
from tests.engine.echo import MIXES, Echo, expected, make_prompt
from tests.engine.test_scheduling import random_pieces, random_standing, submit
from tests.support.local import nixl_transport
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("cheap_reads")

BLOCK = 4
PIECES = [1, 2, 3] * 5 + [(1, 70)] + [3, 2] * 8
CACHED = 100  # of its 101 tokens


@pytest.fixture
def start(model, tmp_path):
    started = []

    def start(mix="full", stores=None, **settings):
        if stores is None:
            regions = [EMBEDDINGS, *map(cache_region, range(4))]
            stores = [DiskStore(PageFolder(tmp_path, None, 3600), dict.fromkeys(regions, mix))]
        settings = {"tokens_per_block": BLOCK, "kv_max_tokens": 256} | settings
        started.append(Echo(model, MIXES[mix], stores=stores, **settings))
        return started[-1]

    yield start
    for echo in started:
        echo.engine.close()


def settle(echo):
    def is_settled():
        echo.finish()
        return not (echo.held() or echo.engine.stats().pages_unwritten)

    wait_until(is_settled)
    assert not echo.failures


def answer(echo, pieces=PIECES, loan=b""):
    """What it reports of its hits."""
    prompt, seen = make_prompt(pieces)
    echo.events.clear()
    echo.engine.submit(Compute("job", "job", prompt, Generate(Sampling(6)), loan=loan))
    settle(echo)
    assert echo.tokens.pop("job") == expected(seen, 6, echo.groups)
    (started,) = [event for event in echo.events if isinstance(event, Started)]
    return started.cached_tokens, dict(started.fetched)


def page_files(tmp_path):
    return sorted((tmp_path / "pages").glob("*-*"))


@pytest.mark.parametrize("mix", MIXES)
def test_a_new_engine_computes_and_encodes_nothing_that_is_on_disk(start, mix):
    assert answer(start(mix)) == (0, {})
    second = start(mix)
    assert answer(second) == (CACHED, {"cached_tokens_disk": CACHED, "cached_tiles_disk": 1})
    assert not any(isinstance(event, NeedAssets) for event in second.events)
    stats = second.engine.stats()
    assert (stats.prompt_tokens_computed, stats.prompt_tokens_from_disk) == (1, CACHED)
    assert (stats.tiles_encoded, stats.tiles_from_disk, stats.disk_bytes_written) == (0, 1, 0)
    assert answer(second) == (CACHED, {})
    reply = expected(make_prompt(PIECES)[1], 6, second.groups)
    assert answer(start(mix), [*PIECES, *reply, 1, 2])[0] == CACHED + BLOCK


@pytest.mark.parametrize("mix", MIXES)
def test_host_memory_gives_back_what_the_pool_has_lost_and_keeps_to_its_size(start, mix):
    echo = start(mix, [HostStore(1 << 20)], kv_max_tokens=128, max_batch_size=1)
    small = start(mix, [store := HostStore(64)], kv_max_tokens=128, max_batch_size=1)
    for each in (echo, small):
        for pieces in (PIECES, *([n] * 120 for n in range(4, 10))):
            answer(each, pieces)
    assert answer(echo) == (CACHED, {"cached_tokens_host": CACHED})
    assert answer(small) == (0, {})
    assert 0 < sum(page.nbytes for page in store._pages.values()) <= 64


@pytest.mark.parametrize("mix", ["full", "all"])
def test_whichever_file_is_damaged_the_answer_is_right_and_the_file_is_made_again(
    start, tmp_path, mix
):
    answer(start(mix))
    failures = 0
    for path in random.Random(0).sample(page_files(tmp_path), 25):
        whole = path.read_bytes()
        path.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
        answer(echo := start(mix))
        if echo.engine.stats().failed_fetches:
            failures += 1
            assert path.read_bytes() == whole
        path.write_bytes(whole)
    assert failures  # not every file is read: some are of the answer, or behind a window


def test_what_arrived_before_a_damaged_block_is_used(start, tmp_path):
    answer(start())
    tenth = BlockHashes(make_prompt(PIECES)[0], BLOCK).extend()[10].hex()
    (path,) = [path for path in page_files(tmp_path) if path.name.endswith(tenth)]
    path.write_bytes(b"")
    assert answer(start()) == (40, {"cached_tokens_disk": 40, "cached_tiles_disk": 1})


def test_a_folder_that_cannot_be_written_costs_only_the_cache(start, tmp_path, caplog):
    echo = start()
    answer(echo, [1] * 9)
    shutil.rmtree(tmp_path / "pages")
    (tmp_path / "pages").touch()
    answer(echo)
    assert caplog.text.count("The disk cache is missing pages") == 1
    (tmp_path / "pages").unlink()
    answer(echo)
    assert answer(start())[0] == CACHED


def test_nothing_is_kept_or_read_where_computing_is_quicker(start, tmp_path, monkeypatch):
    answer(start())
    before = page_files(tmp_path)
    monkeypatch.setattr(ReadRate, "_seconds_per_byte", lambda rate: 1.0)
    answer(echo := start(), [5, (2, 9)] * 3)
    assert page_files(tmp_path) == before
    assert answer(echo) == (0, {})


def test_without_prefix_caching_no_block_is_kept(start, tmp_path):
    answer(start(enable_block_reuse=False), [1] * 40)
    assert not page_files(tmp_path)


class HeldStore(HostStore):
    """The methods that are named in `holding` wait for `go`."""

    def __init__(self):
        super().__init__(1 << 20)
        self.holding, self.reached, self.go = (), threading.Event(), threading.Event()

    def __getattribute__(self, name):
        if name in object.__getattribute__(self, "__dict__").get("holding", ()):
            self.reached.set()
            self.go.wait(60)
        return super().__getattribute__(name)


@pytest.mark.parametrize("method", ["holds", "load", "save"])
def test_a_store_that_hangs_holds_up_no_answer_for_good(start, monkeypatch, method):
    monkeypatch.setattr(fetcher, "_LOOKUP_SECONDS", 0.01 if method == "holds" else 60)
    text, store = [1, 2, 3] * 9, HeldStore()
    if method != "save":
        answer(start(stores=[store]), text)
    store.holding = (method,)
    echo = start(stores=[store], kv_max_tokens=64, kv_transfer_timeout_ms=20)
    for pieces in (text, [4] * 30, [5] * 30):
        wanted = submit(echo, "job", pieces, 4)
        wait_until(lambda: echo.finish() or len(echo.tokens.get("job", ())) == 4)
        assert echo.tokens.pop("job") == wanted
        assert store.reached.wait(60)
    store.go.set()
    settle(echo)
    # The block that was being written has been reused since, so it must not have been kept.
    answer(start(stores=[store]), text)


def test_a_sequence_that_ends_under_a_read_keeps_its_blocks_until_the_read_does(start):
    store = HeldStore()
    answer(start(stores=[store]), [1] * 41)
    store.holding = ("load",)
    echo = start(stores=[store])
    submit(echo, "job", [1] * 41, 4)
    echo.finish()
    echo.engine.submit(Cancel("job"))
    echo.finish()
    assert echo.held() == {"kv_blocks_used": 10}
    store.go.set()
    settle(echo)
    assert answer(echo, [1] * 41) == (40, {})


def test_requests_that_arrive_together_read_their_prefix_once(start):
    answer(start())
    echo = start(kv_max_tokens=1024)
    wanted = {job: submit(echo, job, PIECES, 3) for job in "abc"}
    settle(echo)
    assert echo.tokens == wanted
    stats = echo.engine.stats()
    assert (stats.prompt_tokens_from_disk, stats.prompt_tokens_cached) == (CACHED, 3 * CACHED)


@pytest.mark.parametrize("mix", MIXES)
def test_any_load_on_a_small_pool_with_failing_files_gives_the_right_tokens(start, tmp_path, mix):
    earlier, read = [[1]], 0
    for seed in range(8):
        rng = random.Random(seed)
        sizes = {"kv_max_tokens": rng.choice([96, 128]), "max_batch_size": rng.choice([2, 16])}
        echo = start(mix, overlap=seed % 2, pages=rng.choice([3, 16]), max_num_tokens=8, **sizes)
        wanted, cancelled = {}, set()
        for job in map(str, range(20)):
            standing = random_standing(rng) if seed > 4 else None
            wanted[job] = submit(echo, job, random_pieces(rng, earlier), 20, standing=standing)
            for _ in range(rng.choice([0, 1, 6])):
                echo.step()
            if rng.random() < 0.15:
                cancelled.add(victim := rng.choice(list(wanted)))
                echo.engine.submit(Cancel(victim))
            if rng.random() < 0.3 and (files := page_files(tmp_path)):
                rng.choice(files).write_bytes(b"torn")
        settle(echo)
        for job, tokens in wanted.items():
            got = echo.tokens.get(job, [])
            assert got == (tokens[: len(got)] if job in cancelled else tokens), (seed, job)
        read += echo.engine.stats().prompt_tokens_from_disk
    assert read


def lend(echo):
    prompt = make_prompt(PIECES)[0]
    hashes, tiles = BlockHashes(prompt, BLOCK).extend(), [prompt.items[0].tiles[0].key]
    echo.engine.submit(Lend("loan", "loan", tuple(hashes), tuple(tiles)))
    echo.finish()
    return next(event.handoff for event in echo.events if isinstance(event, Offer))


@pytest.mark.parametrize("mix", MIXES)
def test_a_loan_holds_no_room_and_is_read_whole_unless_its_pages_were_reused(start, mix):
    settings = {"connect": nixl_transport, "kv_max_tokens": 128, "max_batch_size": 1}
    lender, first, second = (start(mix, [], **settings) for _ in range(3))
    answer(lender)
    loan = lend(lender)
    assert lender.held() == {"leases": 1}
    wanted = CACHED, {"cached_tokens_peer": CACHED, "cached_tiles_peer": 1}
    assert answer(first, loan=loan) == wanted
    for token in range(4, 10):
        submit(lender, str(token), [token] * 120, 1)
    settle(lender)
    assert answer(second, loan=loan) == (0, {})
    assert second.engine.stats().failed_fetches == 1


def test_a_rate_follows_its_measurements_and_forgets_them(monkeypatch):
    monkeypatch.undo()
    rate, pages = ReadRate(), [Page("", b"", (), 1 << 30)]
    assumed = rate.seconds(1 << 30)
    rate.observe(pages, 100.0)
    assert rate.seconds(1 << 30) == pytest.approx(100, rel=0.05)
    rate._measured_at -= 301
    assert rate.seconds(1 << 30) == assumed < Pacer(0, shares_cores=False).seconds_for(0, 1)


def test_a_transport_that_cannot_start_costs_only_the_loan(start):
    answer(lender := start(stores=[], connect=nixl_transport))
    borrower = start(stores=[], connect=lambda _: LateTransport(lambda: 1 / 0))
    assert answer(borrower, loan=lend(lender)) == (0, {})
