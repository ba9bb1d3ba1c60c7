"""The C++ kernels' helper threads, under callers that overlap, pause, end and fork."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.kernels.oracle import randn
from tests.support.waiting import wait_until


@pytest.fixture
def products(own, set_threads):
    """Whether a product comes out right with every thread count, after each pause."""
    linear = own.linear(randn(512, 256), randn(512))
    x = randn(3, 256).bfloat16()
    set_threads(1)
    expected = linear.logits(x)

    def are_right():
        results = []
        for threads in (5, 2, 9, 3):
            torch.set_num_threads(threads)
            for pause in (0, 0.0002, 0.002) * 10:
                time.sleep(pause)
                results.append(torch.equal(linear.logits(x), expected))
        return all(results)

    return are_right


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_callers_overlap_and_their_helpers_end_with_them(products):
    before = thread_ids()
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: products(), range(3)))
        assert len(thread_ids() - before) >= 3 * 8
    wait_until(lambda: not thread_ids() - before, 30)


def test_helpers_that_never_run_are_not_waited_for(products):
    """A forked child believes in its parent's helpers, but has none."""
    assert products()

    def in_child():
        assert products()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    code = child.exitcode
    child.kill()
    assert code == 0
