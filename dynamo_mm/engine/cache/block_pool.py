"""Reference counts and the prefix cache of one cache group's blocks."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from dynamo_mm.engine.reporter import Reporter

NO_BLOCK = -1


class BlockPool:
    def __init__(self, size: int, reporter: Reporter | None = None) -> None:
        """With a `reporter`, routers hear of the hashes that it holds."""
        self.size = size
        self._reporter = reporter
        self._references = [0] * size
        # A stack, so that memory that is already mapped and warm is used again first.
        self._blank = list(reversed(range(size)))
        self.ever_used = 0  # those are the first ones
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self.block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.on_loss: Callable[[bytes], None] = lambda block_hash: None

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
        self.ever_used = max(self.ever_used, self.size - len(self._blank))
        self.retain(blocks)
        return blocks

    def hold(self, hashes: Sequence[bytes]) -> list[int]:
        """The cached block of each hash, or else a new one for the caller to fill."""
        cached = [self.block_of.get(block_hash) for block_hash in hashes]
        self.retain(block for block in cached if block is not None)
        return [self.allocate(1)[0] if block is None else block for block in cached]

    def publish(self, block: int, block_hash: bytes) -> bool:
        """Make a held block findable, once its contents exist. False if another has that hash."""
        if block_hash in self.block_of:
            return False
        self.block_of[block_hash] = block
        self._hash_of[block] = block_hash
        self._report(block_hash, held=True)
        return True

    def forget(self, block_hash: bytes) -> None:
        if (block := self.block_of.pop(block_hash, None)) is None:
            return
        del self._hash_of[block]
        self.on_loss(block_hash)
        self._report(block_hash, held=False)
        if block in self._idle:
            del self._idle[block]
            self._blank.append(block)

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
        self.forget(self._hash_of[next(iter(self._idle))])
        return self._blank.pop()

    def _report(self, block_hash: bytes, *, held: bool) -> None:
        if self._reporter:
            self._reporter.cache_changes[block_hash] = held
