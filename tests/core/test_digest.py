"""The digest is the one that the protocol states, and ordinary corruptions change it, at any element width."""

import numpy as np
import pytest

from fp8sync.bridge.kernels import keys
from tests.support.digests import TILE, TYPES, check_corruptions, check_the_stated_digest


def test_the_digest_is_the_one_that_the_protocol_states():
    check_the_stated_digest("cpu")


def test_no_two_words_of_a_tile_share_half_a_key():
    """Else they could swap their other halves unseen."""
    for half in keys.WORD_KEYS.view(np.uint32).reshape(-1, 2).T:
        assert len(np.unique(half)) == TILE // 8


@pytest.mark.parametrize("name", TYPES)
def test_no_ordinary_corruption_is_missed(name):
    check_corruptions("cpu", name, trials=20)
