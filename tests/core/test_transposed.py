"""Either side may hold a stacked tensor's matrices transposed."""

import itertools

import pytest

from fp8sync.bridge.formats import BF16, FP8
from tests.support.transposes import check_transposes


@pytest.mark.parametrize(("have", "want"), [*itertools.product([BF16, FP8], repeat=2)], ids=lambda format: format.dtype)
def test_each_pairing_of_orientations_gives_the_same_values(have, want):
    check_transposes(have, want, "cpu")
