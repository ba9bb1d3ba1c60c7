"""Reference counts and the prefix cache of the KV blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from dynamo_mm.engine.journal import Journal


class BlockPool:
    def __init__(self, size: int, journal: Journal) -> None:
        self.size = size
        self._journal = journal
        self._references = [0] * size
        # A stack, so that memory that is already mapped and warm is used again first.
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self.block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix. They stay evictable until retained."""
        blocks = []
        for block_hash in hashes:
            if (block := self.block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._idle.pop(block, None)

    def allocate(self, count: int) -> list[int]:
        """`count` must be at most `free`."""
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.retain(blocks)
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Make a held block findable, once its contents exist."""
        if block_hash not in self.block_of:
            self.block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._journal.cache_changes[block_hash] = True

    def release(self, blocks: Sequence[int]) -> None:
        # Tails go first, so that the prefixes that they depend on outlast them.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self.block_of[block_hash]
        self._journal.cache_changes[block_hash] = False
        return block
