import mmap

import pytest
import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import select_kernels
from dynamo_mm.kernels.selection import INSTRUCTION_SET
from tests.kernels.arm.emulation import PROCESSORS, guest


def test_an_instruction_set_can_be_forced(own, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET, own.instruction_set)
    assert select_kernels(own.device, torch.bfloat16).instruction_set == own.instruction_set


def test_one_that_the_processor_lacks_is_refused_by_name(own, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET, "MMX")
    with pytest.raises(
        StartupError, match=f"is 'MMX'; this processor runs .*{own.instruction_set}"
    ):
        select_kernels(own.device, torch.bfloat16)


@pytest.mark.parametrize("level", PROCESSORS)
def test_an_arm_processor_is_offered_its_own_level_and_those_below(level):
    levels = list(PROCESSORS)
    assert guest(level).offered == levels[levels.index(level) :]


def test_weights_are_placed_where_there_are_no_huge_pages(own, monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    assert own.linear(torch.ones(1, 2))(torch.ones(1, 2).bfloat16()).item() == 2
