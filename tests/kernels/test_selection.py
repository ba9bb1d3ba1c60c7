import pytest
import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import select_kernels
from dynamo_mm.kernels.selection import INSTRUCTION_SET


def test_an_instruction_set_can_be_forced(native, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET, native.instruction_set)
    assert select_kernels(native.device, torch.bfloat16).instruction_set == native.instruction_set


def test_one_that_the_processor_lacks_is_refused_by_name(native, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET, "NEON")
    with pytest.raises(StartupError, match=r"is 'NEON'; this processor runs .*AVX2"):
        select_kernels(native.device, torch.bfloat16)
