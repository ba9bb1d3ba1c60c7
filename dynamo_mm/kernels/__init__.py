"""The few operations that a transformer spends its time in, for each kind of device."""

from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.batch import AttentionBatch, CacheView, Reach
from dynamo_mm.kernels.experts import RoutedExperts, Routing
from dynamo_mm.kernels.reference import Linear, Norm, PagedAttention
from dynamo_mm.kernels.selection import default_dtype, select_kernels
from dynamo_mm.kernels.weight import Weight

__all__ = [
    "AttentionBatch",
    "CacheView",
    "Kernels",
    "Linear",
    "Norm",
    "PagedAttention",
    "Reach",
    "RoutedExperts",
    "Routing",
    "Weight",
    "default_dtype",
    "select_kernels",
]
