"""The few operations that a transformer spends its time in, for each kind of device."""

from dynamo_mm.kernels.batch import AttentionBatch
from dynamo_mm.kernels.reference import CrossAttention, Kernels, Layer, Linear, Norm, PagedAttention
from dynamo_mm.kernels.selection import default_dtype, select_kernels
from dynamo_mm.kernels.weight import Weight

__all__ = [
    "AttentionBatch",
    "CrossAttention",
    "Kernels",
    "Layer",
    "Linear",
    "Norm",
    "PagedAttention",
    "Weight",
    "default_dtype",
    "select_kernels",
]
