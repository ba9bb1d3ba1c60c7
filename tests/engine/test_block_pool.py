import random

import pytest
import torch

from dynamo_mm.engine.cache.block_pool import BlockPool
from dynamo_mm.engine.cache.reserve import Reserve
from dynamo_mm.engine.reporter import Reporter


@pytest.mark.parametrize("seed", range(20))
def test_held_blocks_are_never_handed_out_and_hashes_find_their_own_contents(seed):
    rng = random.Random(seed)
    reporter = Reporter()
    pool = BlockPool(12, reporter)
    holders, contents, believed = [], {}, set()
    for _ in range(300):
        if holders and rng.random() < 0.45:
            pool.release(holders.pop(rng.randrange(len(holders))))
        else:
            family = rng.randrange(5)
            hashes = [bytes([family, depth]) for depth in range(rng.randint(1, 5))]
            cached = pool.match(hashes)
            assert [contents[block] for block in cached] == hashes[: len(cached)]
            if len(hashes) - len(cached) <= pool.free - pool.count_idle(cached):
                pool.retain(cached)
                new = pool.allocate(len(hashes) - len(cached))
                assert not set(new) & {block for held in [*holders, cached] for block in held}
                for block, block_hash in zip(new, hashes[len(cached) :], strict=True):
                    contents[block] = block_hash
                    pool.publish(block, block_hash)
                holders.append(cached + new)
        assert pool.free == pool.size - len({block for held in holders for block in held})
        report = reporter.take_report()
        believed = (believed | set(report.stored)) - set(report.evicted)
        assert believed == set(pool.block_of)


def test_a_prefix_outlasts_its_tail():
    pool = BlockPool(3, Reporter())
    blocks = pool.allocate(3)
    for block, block_hash in zip(blocks, [b"a", b"b", b"c"], strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)
    pool.allocate(1)
    assert pool.match([b"a", b"b", b"c"]) == blocks[:2]


def test_a_reserve_touches_only_blocks_that_were_never_used():
    pool, memory = BlockPool(12), torch.ones(12, 2, 4096)
    reserve = Reserve(pool, memory)

    def touched():
        while reserve.extend():
            pass
        found = (memory.view(torch.uint8) != 1).flatten(1).any(1).nonzero().flatten().tolist()
        memory.view(torch.uint8).fill_(1)
        return found

    memory.view(torch.uint8).fill_(1)
    assert touched() == []
    pool.release(pool.allocate(3))
    assert touched() == [3, 4, 5]
    pool.allocate(2)
    assert touched() == []
    pool.allocate(6)
    assert touched() == [8, 9, 10, 11]
