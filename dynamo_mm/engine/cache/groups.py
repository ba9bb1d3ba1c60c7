"""Which blocks a sequence holds in each kind of cache group, and when it gives them up."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from collections.abc import Sequence as Many
from dataclasses import dataclass, field

from dynamo_mm.engine.cache.block_pool import NO_BLOCK, BlockPool
from dynamo_mm.engine.sequence import Sequence, Table

# A stream with more room than this in its last block does not need its next one soon.
_NEAR_TOKENS = 128

Holds = Callable[[bytes], bool]  # whether a source has the block with that hash


def _nowhere(block_hash: bytes) -> bool:
    return False


@dataclass(eq=False)
class Group(ABC):
    """`hit` counts leading blocks. A sequence's hashes are up to date when a method is called."""

    pool: BlockPool
    block_size: int
    # Blocks that sequences may come to hold. Giving up a shared block frees none, so a group whose
    # sequences trade blocks for new ones counts as if none were shared.
    claimed: int = field(default=0, init=False)

    #: Whether its blocks are final once written, and so can be sent while a prompt is under way.
    is_final = False

    @abstractmethod
    def longest_hit(self, hashes: list[bytes], most: int, elsewhere: Holds = _nowhere) -> int:
        """The longest prefix, of at most `most` blocks, from which it could resume."""

    @abstractmethod
    def to_resume(self, hit: int) -> range:
        """The places in the chain whose blocks it needs for that."""

    @abstractmethod
    def fits(self, sequence: Sequence, hit: int, streams: Collection[Sequence]) -> bool:
        """Whether it can compute its known tokens without squeezing out one of `streams`."""

    @abstractmethod
    def admit(self, sequence: Sequence, hit: int) -> Table:
        """Where the pool lacks a block of the hit, the caller has to read it."""

    @abstractmethod
    def prepare(self, sequence: Sequence, table: Table, end: int) -> None:
        """For a step from `computed` to `end`. It may be repeated."""

    def can_grow(self, sequence: Sequence, table: Table, end: int) -> bool:
        """Whether tokens that were not known at admission can be prepared."""
        return True

    def rewind(self, sequence: Sequence, table: Table) -> None:
        """Give up the blocks that only rejected drafts needed."""
        needed = self._count(sequence.known)
        self.pool.release(table.blocks[needed:])
        del table.blocks[needed:]

    def can_ever_hold(self, sequence: Sequence, tokens: int) -> bool:
        return True

    def publish(self, sequence: Sequence, table: Table, tokens: int) -> None:
        """Offer what the first `tokens` have left to the prefix cache."""
        full = tokens // self.block_size
        for index in range(max(table.published, table.first), full):
            self.pool.publish(table.blocks[index], sequence.hashes.values[index])
        table.published = max(table.published, full)

    def outgoing(self, sequence: Sequence, table: Table, start: int, end: int) -> range:
        """The entries to send for the tokens in that range. They then stay until `release`."""
        return range(max(start // self.block_size, table.first), -(-end // self.block_size))

    def incoming(self, table: Table, offered: range) -> range:
        """Of the entries that are offered, those to read."""
        return range(max(offered.start, table.published, table.first), offered.stop)

    def pin(self, blocks: Many[int]) -> None:
        """A read has its own hold, since it may outlive its sequence."""
        self.pool.retain(blocks)
        self.claimed += len(blocks)

    def unpin(self, blocks: Many[int]) -> None:
        self.pool.release(blocks)
        self.claimed -= len(blocks)

    def release(self, table: Table) -> None:
        self.pool.release([block for block in table.blocks if block != NO_BLOCK])
        self._claim(table, 0)

    def _claim(self, table: Table, count: int) -> None:
        self.claimed += count - table.claim
        table.claim = count

    def _count(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class FullGroup(Group):
    """Every token's KV. A sequence gets all the blocks of its prompt at once."""

    is_final = True

    def longest_hit(self, hashes: list[bytes], most: int, elsewhere: Holds = _nowhere) -> int:
        held = self.pool.block_of
        for index, block_hash in enumerate(hashes[:most]):
            if block_hash not in held and not elsewhere(block_hash):
                return index
        return most

    def to_resume(self, hit: int) -> range:
        return range(hit)

    def fits(self, sequence: Sequence, hit: int, streams: Collection[Sequence]) -> bool:
        # Leave each stream its next block, or the newcomer would only be preempted.
        headroom = sum(-other.known % self.block_size < _NEAR_TOKENS for other in streams)
        idle = self.pool.count_idle(self.pool.match(sequence.hashes.values[:hit]))
        return self._count(sequence.known) - hit + headroom <= self.pool.free - idle

    def admit(self, sequence: Sequence, hit: int) -> Table:
        cached = self.pool.hold(sequence.hashes.values[:hit])
        return Table(cached + self.pool.allocate(self._count(sequence.known) - hit), hit)

    def can_grow(self, sequence: Sequence, table: Table, end: int) -> bool:
        return self._count(end) - len(table.blocks) <= self.pool.free

    def prepare(self, sequence: Sequence, table: Table, end: int) -> None:
        if end > len(table.blocks) * self.block_size:
            table.blocks += self.pool.allocate(self._count(end) - len(table.blocks))


def window_blocks(reach: int, longest_chunk: int, block_size: int) -> int:
    """The most that one sequence holds in a Window group."""
    return (reach + longest_chunk) // block_size + 3


@dataclass(eq=False)
class WindowGroup(Group):
    """The KV that queries still reach, counted from the last whole block so that it is a hit."""

    first_key: Callable[[int], int]  # of a query at that position
    longest_reach: int
    longest_chunk: int | None  # None if prompts are not cut

    def longest_hit(self, hashes: list[bytes], most: int, elsewhere: Holds = _nowhere) -> int:
        hit = most
        for index in reversed(range(most)):
            if index < self._first_block(hit):
                break
            if hashes[index] not in self.pool.block_of and not elsewhere(hashes[index]):
                hit = index
        return hit

    def to_resume(self, hit: int) -> range:
        return range(self._first_block(hit), hit)

    def fits(self, sequence: Sequence, hit: int, streams: Collection[Sequence]) -> bool:
        need = self._need(sequence, self._resumes_at(sequence, hit), sequence.known)
        return self.claimed + need + len(streams) <= self.pool.size

    def admit(self, sequence: Sequence, hit: int) -> Table:
        resumes_at = self._resumes_at(sequence, hit)
        first = self._first_block(resumes_at)
        cached = self.pool.hold(sequence.hashes.values[first:hit])
        table = Table([NO_BLOCK] * first + cached, hit, first)
        self._claim(table, self._need(sequence, resumes_at, sequence.known))
        if sequence.awaits_kv:
            table.blocks += self.pool.allocate(self._count(sequence.known) - len(table.blocks))
        return table

    def can_grow(self, sequence: Sequence, table: Table, end: int) -> bool:
        need = self._need(sequence, sequence.computed // self.block_size, end)
        return need <= table.claim or self.claimed + need - table.claim <= self.pool.size

    def can_ever_hold(self, sequence: Sequence, tokens: int) -> bool:
        return self._need(sequence, 0, tokens) <= self.pool.size

    def prepare(self, sequence: Sequence, table: Table, end: int) -> None:
        whole = sequence.computed // self.block_size
        for index in range(table.first, self._first_block(whole)):
            self.pool.release([table.blocks[index]])
            table.blocks[index], table.first = NO_BLOCK, index + 1
        self._claim(table, self._need(sequence, whole, max(end, sequence.known)))
        table.blocks += self.pool.allocate(self._count(end) - len(table.blocks))

    def _resumes_at(self, sequence: Sequence, hit: int) -> int:
        return (sequence.known - 1) // self.block_size if sequence.awaits_kv else hit

    def _first_block(self, whole: int) -> int:
        return self.first_key(whole * self.block_size) // self.block_size

    def _need(self, sequence: Sequence, whole: int, tokens: int) -> int:
        chunk = max(self.longest_chunk or tokens, sequence.layout.longest_whole_span)
        most = window_blocks(self.longest_reach, chunk, self.block_size)
        return min(self._count(tokens) - self._first_block(whole), most)


@dataclass(slots=True)
class _States(Table):
    """Its blocks are two slots: the one that a step reads, and the one that it writes."""

    tokens: tuple[int, int] = (0, 0)  # that each has taken in
    passing: bytes | None = None  # the hash of a snapshot that the next one replaces

    def block_for(self, index: int) -> int:
        return self.blocks[1]


class SnapshotGroup(Group):
    """A step never changes the state that it reads, so a snapshot is only a slot with a hash.

    Those at a sequence's `resume_points` stay. Of its others, only the latest does.
    """

    def longest_hit(self, hashes: list[bytes], most: int, elsewhere: Holds = _nowhere) -> int:
        held, hits = self.pool.block_of, range(most, 0, -1)
        return next((n for n in hits if hashes[n - 1] in held or elsewhere(hashes[n - 1])), 0)

    def to_resume(self, hit: int) -> range:
        return range(hit)[-1:]

    def fits(self, sequence: Sequence, hit: int, streams: Collection[Sequence]) -> bool:
        return self.claimed + 2 <= self.pool.size

    def admit(self, sequence: Sequence, hit: int) -> Table:
        size = self.block_size
        if sequence.awaits_kv:
            table = _States(self.pool.allocate(2), hit)
            table.tokens = (sequence.known - 1) // size * size, sequence.known
        else:
            slot = self.pool.hold([sequence.hashes.values[hit - 1]])[0] if hit else NO_BLOCK
            table = _States([NO_BLOCK, slot], hit)
            table.tokens = 0, hit * size
        self._claim(table, 2)
        return table

    def prepare(self, sequence: Sequence, table: Table, end: int) -> None:
        assert isinstance(table, _States)
        if table.tokens[1] == sequence.computed:
            self._replace_source(table, table.blocks[1])
            table.blocks[1:] = self.pool.allocate(1)
        table.tokens = sequence.computed, end

    def rewind(self, sequence: Sequence, table: Table) -> None:
        """The next step reads the same state again."""

    def publish(self, sequence: Sequence, table: Table, tokens: int) -> None:
        assert isinstance(table, _States)
        for slot, taken in zip(table.blocks, table.tokens, strict=True):
            whole, rest = divmod(taken, self.block_size)
            if rest or taken > tokens or whole <= table.published:
                continue
            table.published, key = whole, sequence.hashes.values[whole - 1]
            if table.passing:
                self.pool.forget(table.passing)
            is_new = self.pool.publish(slot, key)
            table.passing = key if is_new and taken not in sequence.resume_points else None

    def outgoing(self, sequence: Sequence, table: Table, start: int, end: int) -> range:
        """The state, and before it the snapshot from which the same prompt would resume."""
        whole = (end - 1) // self.block_size
        snapshot = self.pool.block_of.get(sequence.hashes.values[whole - 1]) if whole else None
        if snapshot is None:
            return range(1, 2)
        self.pool.retain([snapshot])
        self._replace_source(table, snapshot)
        return range(2)

    def incoming(self, table: Table, offered: range) -> range:
        assert isinstance(table, _States)
        if offered.start or table.tokens[0] <= table.published * self.block_size:
            table.tokens = 0, table.tokens[1]
            return range(1, 2)
        return offered

    def _replace_source(self, table: Table, slot: int) -> None:
        self.pool.release([table.blocks[0]] if table.blocks[0] != NO_BLOCK else [])
        table.blocks[0] = slot


def common_hit(
    groups: Collection[Group], hashes: list[bytes], most: int, elsewhere: Many[Holds] = ()
) -> int:
    """The longest prefix that all groups accept. `elsewhere` is by group."""
    agreeing = 0
    for group, holds in itertools.cycle(itertools.zip_longest(groups, elsewhere)):
        hit = group.longest_hit(hashes, most, holds or _nowhere)
        agreeing, most = agreeing + 1 if hit == most else 1, hit
        if agreeing == len(groups):
            break
    return most
