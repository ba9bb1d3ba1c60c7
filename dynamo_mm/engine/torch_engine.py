"""Our own engine. It has no role: each job says where its KV comes from and whether to keep it."""

import logging
import math
import queue
import time
from collections.abc import Callable, Collection, Mapping
from collections.abc import Sequence as Many
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from dynamo_mm.engine.adapters import AdapterCache
from dynamo_mm.engine.assets import MissingAssets
from dynamo_mm.engine.cache.memory import PAGE_ROWS, manage
from dynamo_mm.engine.cache.reads import PendingReads
from dynamo_mm.engine.cache.reserve import Reserve
from dynamo_mm.engine.drafts.drafter import Drafter
from dynamo_mm.engine.drafts.model import ModelGuesser
from dynamo_mm.engine.grammar import ConstraintCompiler
from dynamo_mm.engine.kv_exchange import KvExchange
from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.pacer import Cores, Pacer
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.runner import ModelRunner
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.engine.shares import WARY_SLICE_SECONDS
from dynamo_mm.engine.step_executor import StepExecutor
from dynamo_mm.engine.tasks import assign
from dynamo_mm.engine.tiers.page_bytes import PageBytes
from dynamo_mm.engine.tiers.stores import PageStore
from dynamo_mm.engine.tiers.tiers import Tiers
from dynamo_mm.engine.tiles.embedding_arena import EmbeddingArena
from dynamo_mm.engine.tiles.embedding_cache import EmbeddingCache
from dynamo_mm.engine.tiles.encoder import Owner, TileEncoder
from dynamo_mm.engine.tiles.supply import TileSupply
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol import messages
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.protocol.messages import Command, Compute, Failed, Report
from dynamo_mm.protocol.request import AdapterData, Tile, TileData
from dynamo_mm.protocol.status import WorkerStats
from dynamo_mm.transfer.interface import EMBEDDINGS, TransportFactory, cache_regions

logger = logging.getLogger(__name__)

Work = Command | Callable[[], None]


class TorchEngine:
    def __init__(
        self,
        loaded: Loaded,
        connect: TransportFactory,
        *,
        shares_cores: bool = False,
        cores: Cores | None = None,
        make_runner: Callable[[Loaded, EmbeddingCache, EmbeddingArena], ModelRunner] = ModelRunner,
        stores: Many[PageStore] = (),
        lends_by: str = "",
    ) -> None:
        config = loaded.config
        pools = cache_regions(loaded.pools) | {EMBEDDINGS: loaded.embeddings}
        regions = {name: pool for name, pool in pools.items() if len(pool)}
        transport = self._transport = connect(regions)
        self._config = config
        self._two_way_tokens = loaded.model.shape.two_way_tokens
        self._constraints = ConstraintCompiler(loaded.model)
        self._grammar_thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._uncompiled: list[Sequence] = []  # only that thread takes from it
        self._inbox: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self._taken: list[Work] = []
        self._request_of: dict[str, Owner] = {}  # of every job
        self._sequences: dict[str, Sequence] = {}
        self._has_work = self._was_prefilling = self._only_reported = False
        self._cores, self._on_gpu = cores, loaded.on_gpu
        self._rests_until: float | None = None
        self._busy_seconds = 0.0

        reporter = self._reporter = Reporter()
        groups = self._groups = manage(loaded.model.shape.caches, loaded.pools, config, reporter)
        owned = zip(groups, loaded.pools, strict=True)
        self._reserves = [Reserve(group.pool, memory) for group, memory in owned if memory.is_cpu]
        missing = self._missing = MissingAssets(reporter)
        cache = self._cache = EmbeddingCache(len(loaded.embeddings), PAGE_ROWS, missing, reporter)
        arena = EmbeddingArena(loaded.embeddings)
        scheduler = self._scheduler = Scheduler(config, groups, cache, reporter)
        self._pacer = Pacer(config.token_gap_target_ms / 1000, shares_cores=shares_cores)
        timeout = config.kv_transfer_timeout_ms / 1000
        reads = self._reads = PendingReads(transport, regions, timeout, self._inbox.put, reporter)
        banks = [bank for bank in (loaded.decoder_bank, loaded.tower_bank) if bank]
        self._adapters = AdapterCache(config.max_loras, banks, missing, reporter, self._end)
        self._kv = KvExchange(transport, reads, scheduler, reporter, self._adapters.release)
        tower, draft_model = loaded.tower, loaded.draft_model
        how = loaded.tower_bank, loaded.kernels.device, scheduler.shares
        encoder = (
            TileEncoder(tower, *how, reporter, None if loaded.on_gpu else cores) if tower else None
        )
        self._tiles = TileSupply(cache, arena, encoder, transport, reads, reporter, self._end)
        runner = self._runner = make_runner(loaded, cache, arena)
        guesser = ModelGuesser(draft_model, runner.noise) if draft_model else None
        drafter = Drafter(config, scheduler, guesser, reporter)
        parts = runner, scheduler, self._kv, self._pacer, drafter, reporter
        self._executor = StepExecutor(*parts, self._end, overlap=loaded.overlap)
        around = transport, reads, scheduler, self._tiles, self._pacer, reporter
        tiers = self._tiers = Tiers(stores, self._page_bytes(regions), *around, self._begin)
        disk = tiers.disk.identity if tiers.disk else ""
        self.info = replace(loaded.describe(transport.name), disk=disk, lends_by=lends_by)

    def submit(self, command: Command) -> None:
        self._inbox.put(command)

    def wait(self, timeout: float) -> bool:
        if not self._has_work:
            is_idle = timeout > 0 and not self._rests_until
            while is_idle and self._inbox.empty() and any(map(Reserve.extend, self._reserves)):
                pass
            rest = self._rests_until - time.perf_counter() if self._rests_until else math.inf
            try:
                self._taken.append(self._inbox.get(timeout=max(0, min(timeout, rest))))
            except queue.Empty:
                return rest <= timeout or self._reads.has_overdue()
        return True

    @torch.inference_mode()
    def step(self) -> Report:
        started = time.perf_counter()
        self._take_in()
        self._tiers.pace(is_busy=bool(self._scheduler.running))
        # A first token or an ask for media goes out at once, or it would arrive a step late.
        is_urgent = self._executor.sample_received() | self._missing.ask()
        self._only_reported = is_urgent and not self._only_reported
        self._has_work = self._only_reported or self._compute()
        self._has_work |= self._adapters.admit(self._scheduler.shares) | self._missing.ask()
        self._tiers.end_step(is_busy=self._has_work or self._rests_until is not None)
        self._busy_seconds += time.perf_counter() - started
        return self._reporter.take_report()

    def stats(self) -> WorkerStats:
        tiles, scheduler = self._tiles, self._scheduler
        return WorkerStats(
            running=len(scheduler.running) + len(tiles.running),
            waiting=len(scheduler.waiting) + len(tiles.waiting) + len(self._adapters.waiting),
            leases=self._kv.leases + len(tiles.leased) + len(self._tiers.lender.loans),
            kv_blocks_used=sum(group.pool.size - group.pool.free for group in self._groups),
            kv_blocks_total=sum(group.pool.size for group in self._groups),
            embedding_pages_used=self._cache.size - self._cache.free,
            embedding_pages_total=self._cache.size,
            busy_seconds=self._busy_seconds,
            transfer_seconds=self._reporter.transfer_seconds,
            **self._reporter.counters,
            **self._tiers.figures(),
        )

    def advanced(self) -> set[str]:
        return self._reporter.take_advanced()

    def cached_keys(self) -> tuple[bytes, ...]:
        blocks = tuple(self._groups[0].pool.block_of) if self._groups else ()
        tiles = (key for key, entry in list(self._cache.entries.items()) if entry.ready)
        return (*blocks, *tiles, *self._adapters.held)

    def disk_keys(self) -> tuple[bytes, ...]:
        return self._tiers.disk.keys() if self._tiers.disk else ()

    def close(self) -> None:
        self._tiers.close()
        self._grammar_thread.shutdown(wait=False, cancel_futures=True)
        self._transport.close()

    def _page_bytes(self, regions: Mapping[str, torch.Tensor]) -> PageBytes:
        return PageBytes(regions)

    def _compute(self) -> bool:
        """Return whether anything was done. The tower runs first, so no token waits behind it."""
        running = self._scheduler.running.values()
        has_rested = self._rests_until is not None
        if not self._take_cores(running):
            return False
        crowding = self._scheduler.shares.crowding(running)
        streaming = any(s.is_streaming and s.party not in crowding for s in running)
        spare = self._pacer.spare_seconds(streaming=streaming)
        if has_rested and streaming:
            spare -= self._pacer.seconds_since_step()
        encoding = self._tiles.is_encoding
        for_batches = self._scheduler.shares.batch_tokens(on_gpu=self._on_gpu)
        parties = {s.party: s.standing.is_batch for s in running} if encoding else {}
        if (batches := {party for party in parties if parties[party]}) and batches <= crowding:
            # The prompt that is first in line gets the step, or else the tower that it waits for.
            encoding, for_batches = not self._scheduler.has_prompts(crowding), 0
        if encoding:
            started = time.perf_counter()
            share = spare / 2 if self._was_prefilling else spare
            is_brief = for_batches < math.inf and 0 < len(batches) == len(parties)
            seconds = self._pacer.encode_seconds(share, streaming=streaming)
            self._tiles.encode(min(seconds, WARY_SLICE_SECONDS) if is_brief else seconds)
            if streaming:
                spare -= time.perf_counter() - started
        known = len(self._scheduler.running)
        launched = self._executor.in_flight
        allowance = self._pacer.prefill_allowance(spare, streaming=streaming)
        chunks = self._scheduler.schedule(allowance, crowding, for_batches)
        self._was_prefilling = any(not chunk.sequence.is_decoding for chunk in chunks)
        self._executor.run(chunks, spare - self._pacer.prefill_seconds(chunks))
        for sequence, start, end, *_ in chunks:
            if start < sequence.prompt_length <= end and not sequence.ended:
                self._tiers.keep(sequence)
        return encoding or bool(launched or chunks) or known != len(self._scheduler.running)

    def _take_cores(self, running: Collection[Sequence]) -> bool:
        """Streams wait for the prompts of a worker on the same cores, as they do for their own."""
        self._rests_until = None
        if self._cores is None:
            return True
        has_prompts = self._tiles.is_encoding or self._scheduler.has_prompts()
        if not (has_prompts or any(s.is_decoding and not s.awaits_kv for s in running)):
            return True
        due = 0.0 if self._on_gpu else self._pacer.next_step_due()
        if not has_prompts and time.perf_counter() < due and self._cores.are_wanted():
            self._rests_until = due
            return False
        self._cores.claim(for_prompts=has_prompts and not self._on_gpu)
        return True

    def _take_in(self) -> None:
        taken, self._taken = self._taken, []
        taken += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for work in taken:
            if callable(work):
                work()
                continue
            try:
                self._obey(work)
            except Exception as error:
                self._end(work.job, _as_request_error(error))
        self._reads.expire()
        # Offers go first: they free another worker, and an export that is complete frees a slot.
        self._adapters.admit(self._scheduler.shares)
        self._tiles.admit(self._scheduler.shares)
        while admitted := self._scheduler.admit():
            for sequence in admitted:
                self._tiles.watch(sequence)
                if not sequence.fetch:
                    self._begin(sequence)

    def _begin(self, sequence: Sequence) -> None:
        if sequence.exports and not sequence.inspector:
            self._kv.export(sequence, sequence.computed)
        self._kv.resume(sequence)

    def _obey(self, command: Command) -> None:
        match command:
            case Compute():
                self._request_of[command.job] = Owner(command.request, command.prompt.standing)
                self._start(command)
            case messages.Encode():
                self._request_of[command.job] = Owner(command.request, command.standing)
                self._check_room([command.tile])
                start = partial(self._tiles.waiting.update, {command.job: command})
                self._adapters.acquire(command.job, command.tile.adapter, command.standing, start)
            case messages.Lend():
                self._request_of[command.job] = Owner(command.request, Standing())
                self._tiers.lend(command)
            case messages.Supply(_, AdapterData() as adapter):
                self._adapters.take(adapter)
            case messages.Supply(_, TileData() as data) if command.job in self._request_of:
                self._tiles.take_data(self._request_of[command.job], data)
            case messages.SupplyOffer() if command.job in self._request_of:
                self._tiles.take_offer(command)
            case messages.Offer() if command.job in self._sequences:
                self._kv.accept(self._sequences[command.job], command)
            case messages.Cancel():
                self._end(command.job, None)

    def _start(self, command: Compute) -> None:
        config = self._config
        sequence = Sequence(
            command,
            config.tokens_per_block,
            self._two_way_tokens,
            share_blocks=config.enable_block_reuse,
        )
        assign(sequence, command.task, self._runner)
        sampling = sequence.sampling
        length = command.prompt.length + (sampling.max_tokens if sampling else len(command.output))
        if length > self.info.max_seq_len:
            raise RequestError(
                f"The request needs {length} tokens, and the limit is {self.info.max_seq_len}."
            )
        self._check_room(sequence.layout.tiles)
        if not all(group.can_ever_hold(sequence, length) for group in self._groups):
            raise RequestError(
                f"The media has {sequence.layout.longest_whole_span} tokens that are computed at "
                "once, which the KV cache has no room for. Send less, or raise max_num_tokens."
            )
        self._sequences[command.job] = sequence
        if command.loan:
            self._tiers.borrow(command.job, command.loan)
        start = partial(self._queue, sequence)
        self._adapters.acquire(command.job, sequence.adapter, sequence.standing, start)

    def _queue(self, sequence: Sequence) -> None:
        sampling = sequence.sampling
        if sampling is None or (sampling.grammar is None and not sampling.bad_words):
            self._scheduler.queue(sequence)
        else:
            self._uncompiled.append(sequence)
            self._grammar_thread.submit(self._compile_next)

    def _compile_next(self) -> None:
        sequence = self._scheduler.shares.order(self._uncompiled.copy())[0]
        self._uncompiled.remove(sequence)
        assert sequence.sampling is not None
        try:
            compiled = self._constraints.compile(sequence.sampling, sequence.output)
        except Exception as error:
            self._inbox.put(partial(self._end, sequence.job, _as_request_error(error)))
        else:
            sequence.grammar, sequence.bad_words = compiled
            self._inbox.put(lambda: None if sequence.ended else self._scheduler.queue(sequence))

    def _check_room(self, tiles: list[Tile]) -> None:
        if not self._cache.can_ever_hold(tiles):
            raise RequestError(
                f"The media needs more than the {self._cache.size * self._cache.page_rows} "
                "embedding rows that a worker holds. Send less, or raise --embedding-cache-gb."
            )

    def _end(self, job: str, error: RequestError | None) -> None:
        if self._request_of.pop(job, None) is None:
            return
        self._reporter.worked.discard(job)
        self._reporter.working.discard(job)
        self._kv.forget(job)
        self._tiles.forget(job)
        self._tiers.forget(job)
        self._adapters.release(job)
        if sequence := self._sequences.pop(job, None):
            sequence.ended = True
            self._tiers.keep(sequence)
            self._scheduler.remove(sequence)
        if error:
            self._reporter.events.append(Failed(job, str(error), error.status))


def _as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A job could not be taken in", exc_info=error)
    return RequestError("A worker could not take this request.", 500)
