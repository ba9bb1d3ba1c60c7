"""A header that tells a batch what its answer was made from, with no second fetch of a link.

It is a JSON object: the model's fingerprint, and the start of each link's digest by `link_key`.
"""

import hashlib

ORIGIN_HEADER = "X-Origin"
MOST_ORIGINS = 64  # proxies allow 4 KB for all headers
DIGEST_DIGITS = 16


def link_key(link: str) -> str:
    return hashlib.sha256(link.encode(errors="replace")).hexdigest()[:12]
