"""Text in an observation, such as a mission, as a vector of fixed size. It needs no vocabulary and no model."""

import functools
import hashlib
import itertools
import re

import numpy as np

TEXT_SIZE = 256
BITS_PER_TOKEN = 4


def get_token_bits(token: str) -> list[int]:
    return list(hashlib.sha256(token.encode()).digest()[:BITS_PER_TOKEN])


@functools.lru_cache(maxsize=4096)
def encode_text(text: str) -> np.ndarray:
    """Returns a Bloom filter of the pairs of adjacent words. Letter case, spacing and punctuation do not count."""
    words = ["^", *re.findall(r"\w+", text.casefold()), "$"]
    bits = np.zeros(TEXT_SIZE, np.int8)
    bits[[bit for pair in itertools.pairwise(words) for bit in get_token_bits(" ".join(pair))]] = 1
    bits.flags.writeable = False
    return bits
