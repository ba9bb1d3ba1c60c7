"""ICC profiles for files that name their colour space in another way."""

import struct
from collections.abc import Sequence

import numpy as np

# The x and y of white, red, green and blue, by their code point in ITU-T H.273.
_PRIMARIES = {
    1: (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # viewers show the other SDR curves as sRGB's
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
_D50 = (0.9642, 1.0, 0.8249)
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


def of_code_points(primaries: int, transfer: int) -> bytes | None:
    if primaries not in _PRIMARIES.keys() - {1} and transfer not in _GAMMAS:
        return None
    return _profile(_PRIMARIES.get(primaries, _PRIMARIES[1]), _GAMMAS.get(transfer))


def of_png(encoding_gamma: float, chromaticity: Sequence[float] | None) -> bytes | None:
    """Of its gAMA and cHRM. Programs write 1/2.2 for sRGB. Nonsense is ignored."""
    points = chromaticity or _PRIMARIES[1]
    is_srgb = abs(encoding_gamma * 2.2 - 1) < 0.05 and np.allclose(points, _PRIMARIES[1], atol=0.01)
    if is_srgb or not 0.1 <= encoding_gamma <= 10:
        return None
    try:
        with np.errstate(all="raise"):
            return _profile(points, 1 / encoding_gamma)
    except (ArithmeticError, ValueError, struct.error):
        return None


def _profile(points: Sequence[float], gamma: float | None) -> bytes:
    x, y = np.reshape(points, (4, 2)).T
    white, *lights = np.transpose([x, y, 1 - x - y])
    white, to_xyz = white / y[0], np.transpose(lights)
    to_xyz = to_xyz * np.linalg.solve(to_xyz, white)
    to_d50 = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white))
    adapted = np.linalg.solve(_BRADFORD, to_d50 @ _BRADFORD @ to_xyz)
    curve = struct.pack(">4s4xH2x", b"para", 0 if gamma else 3)
    curve += _fixed([gamma] if gamma else _SRGB_CURVE)
    tags: dict[bytes, bytes] = {}
    for name, column in zip((b"r", b"g", b"b"), adapted.T, strict=True):
        tags |= {name + b"XYZ": b"XYZ \0\0\0\0" + _fixed(column), name + b"TRC": curve}
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, data in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(data))
        body += data
    head = struct.pack(">I4xI12s12x4s", start + len(body), 4 << 24, b"mntrRGB XYZ ", b"acsp")
    return head.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def _fixed(values: Sequence[float]) -> bytes:
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)
