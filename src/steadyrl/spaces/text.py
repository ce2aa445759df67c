"""Text observations as hashed counts of words and word bigrams."""

import itertools
import re
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import NDArray

BUCKET_COUNT = 128


class WordCounts(Box):
    """The space of `count_words` results, which replaces a text space."""

    def __init__(self) -> None:
        super().__init__(0, 255, (BUCKET_COUNT,), np.uint8)


def is_text(space: Space[Any]) -> bool:
    """Whether `space` is Gymnasium's `Text` or another string space, like MiniGrid's missions."""
    return space.shape is None and getattr(space.dtype, "kind", "") == "U"


@lru_cache(maxsize=4096)
def count_words(text: str) -> NDArray[np.uint8]:
    """Count the words and bigrams of `text` in each hash bucket, [BUCKET_COUNT].

    Stored policies depend on this exact computation, which docs/deploying.md specifies.
    """
    words = re.findall(r"\w+|\S", text.lower())
    terms = [*words, *map(" ".join, itertools.pairwise(words))]
    buckets = [zlib.crc32(term.encode(errors="replace")) % BUCKET_COUNT for term in terms]
    counts = np.bincount(np.array(buckets, int), minlength=BUCKET_COUNT)
    return counts.clip(max=255).astype(np.uint8)
