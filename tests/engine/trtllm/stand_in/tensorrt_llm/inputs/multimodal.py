from dataclasses import dataclass


@dataclass
class MultimodalInput:
    multimodal_hashes: list
    multimodal_positions: list
    multimodal_lengths: list

    @classmethod
    def from_components(cls, mm_hashes, mm_positions, mm_lengths):
        numbers = [*mm_positions, *mm_lengths, *(n for digest in mm_hashes for n in digest)]
        if not all(type(n) is int and -(2**31) <= n < 2**31 for n in numbers):
            raise TypeError("hashes, positions and lengths must be int32")
        if not all(type(digest) is list and len(digest) == 8 for digest in mm_hashes):
            raise ValueError("a hash must be a list of 8 integers")
        if not len(mm_hashes) == len(mm_positions) == len(mm_lengths) > 0:
            raise ValueError("each item needs a hash, a position and a length")
        return cls(mm_hashes, mm_positions, mm_lengths)
