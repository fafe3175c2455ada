"""The digest's definition, and its keys.

A tile is read as little-endian 64-bit words, and the last is padded with zeros. With v = word[i] + WORD_KEYS[i], its
digest is the sum of v * (v >> 32). That of a piece is the sum of its tiles' digests, each times its key. All is
modulo 2**64.

This is a form of UMAC's hash NH: a change in one half of a word is multiplied by the other half, which the key makes
random. So no pattern of changes cancels by itself, and each goes unseen with a chance of about 2**-31 or less.
"""

import numpy as np

LANES = 512  # the words in a run
RUNS = 32  # in a whole tile


def _random_odd(numbers: np.ndarray) -> np.ndarray:
    """These outputs of SplitMix64 from the seed 0, with the lowest bit set."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)


FACTORS = _random_odd(np.arange(LANES + RUNS))
"""One for each lane, and then one for each run. A word's key is a product of two, so a GPU needs no large table."""
WORD_KEYS = np.outer(FACTORS[LANES:], FACTORS[:LANES]).ravel()


def tile_keys(numbers: np.ndarray) -> np.ndarray:
    """The keys of the tiles with these numbers in their pieces."""
    return _random_odd(numbers + len(FACTORS))
