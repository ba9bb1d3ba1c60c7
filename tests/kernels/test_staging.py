import numpy as np
import pytest
import torch

from dynamo_mm.kernels import AttentionBatch
from dynamo_mm.kernels.staging import copy_into, to_device


def test_each_table_leaves_from_a_pinned_buffer_of_its_own(monkeypatch):
    buffers, empty = [], torch.empty

    def pretend_to_pin(*shape, pin_memory, **options):
        assert pin_memory
        buffers.append(empty(*shape, **options))
        return buffers[-1]

    graphed = AttentionBatch.for_graph(1, 1, 16, "meta")
    monkeypatch.setattr(torch, "empty", pretend_to_pin)
    graphed.refill([5], [[7]])
    graphed.refill([6], [[8]])
    AttentionBatch.build([2], [3], [[9]], 16, "meta")
    assert torch.cat(buffers).tolist() == [[0, 1, 5, 7], [0, 1, 6, 8], [0, 2, 3, 9]]


def test_a_cpu_copies_only_what_is_read_only():
    values = np.arange(4)
    assert to_device(values, "cpu").data_ptr() == values.ctypes.data
    values.flags.writeable = False
    to_device(values, "cpu").zero_()
    assert values.tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_values_may_change_while_their_copies_wait_behind_a_step():
    values, targets = np.zeros(1000, np.int64), torch.zeros(8, 1000, dtype=torch.int64).cuda()
    torch.cuda._sleep(10**9)
    for number, target in enumerate(targets):
        values[:] = number
        copy_into(target, values)
    assert torch.equal(targets.cpu(), torch.arange(8)[:, None].expand(8, 1000))
