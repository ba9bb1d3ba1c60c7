"""How many rows Efficient Video Sampling keeps, which is known before anything is encoded."""


def kept_rows(frames: int, rows_per_frame: int, rate: float) -> int:
    """The first frame always stays whole."""
    return max(rows_per_frame, int(frames * rows_per_frame * (1 - rate)))
