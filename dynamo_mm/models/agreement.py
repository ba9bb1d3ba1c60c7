"""How near our logits must be to those of transformers."""

import numpy as np

from dynamo_mm.errors import StartupError

TOLERANCES = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.1}


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The difference's root mean square, as a share of the spread of transformers' logits.

    A constant that is added to a whole row changes no probability, and does not count.
    """
    if ours.shape != theirs.shape:
        raise StartupError(f"we give {ours.shape} logits, and transformers gives {theirs.shape}")
    return float(np.sqrt(((ours - theirs).var(-1) / theirs.var(-1)).mean()))
