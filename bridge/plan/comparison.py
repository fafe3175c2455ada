"""Comparing the scales of pieces that will lie under one scale, before any of them is written."""

from collections.abc import Mapping, Sequence

import numpy as np

from fp8sync.bridge.errors import PeerError, RefusedError, some
from fp8sync.bridge.formats import Region
from fp8sync.bridge.plan.shared_scales import Sharing, cell_numbers


class Comparison:
    """Takes each sender's shared scales for one update, and refuses those that differ under one scale.

    `compared` has each sender's pieces that send theirs, in order, as regions of the tensors where they land.
    """

    def __init__(self, compared: Mapping[int, Sequence[Region]], sharing: Mapping[str, Sharing]) -> None:
        self._names: list[str] = []  # by piece, over all senders
        self._counts: dict[int, int] = {}  # of scales, by sender
        starts: dict[str, int] = {}  # of each leader's scales, in one numbering for all
        size = 0
        cells = []
        for sender, pieces in compared.items():
            for piece in pieces:
                spec = piece.spec
                leader = sharing[spec.name].leader
                if leader not in starts:
                    starts[leader] = size
                    size += len(cell_numbers(spec, spec.box))
                numbers = cell_numbers(spec, piece.box)
                cells.append(np.arange(numbers.start, numbers.stop) + starts[leader])
                self._names.append(spec.name)
                self._counts[sender] = self._counts.get(sender, 0) + len(numbers)

        # By scale that is sent: its piece, and the first one sent that lies under the same scale here.
        self._pieces = np.repeat(np.arange(len(cells)), [len(each) for each in cells])
        _, firsts, inverse = np.unique(np.concatenate([np.zeros(0), *cells]), return_index=True, return_inverse=True)
        self._firsts = firsts[inverse]
        self._scales: dict[int, np.ndarray] = {}

    def take(self, sender: int, values: bytes) -> None:
        if len(values) != self._counts.get(sender, 0) * np.dtype(np.float32).itemsize:
            raise PeerError("the scales do not match the plan")
        self._scales[sender] = np.frombuffer(values, np.float32)

    def require_equal(self) -> None:
        if not self._counts:
            return
        if missing := [str(sender) for sender in self._counts if sender not in self._scales]:
            raise PeerError(f"the scales of trainer rank {some(missing)} have not come")
        scales = np.concatenate([self._scales[sender] for sender in self._counts])
        differ = np.flatnonzero(scales != scales[self._firsts])
        if len(differ):
            _, first_of_each_piece = np.unique(self._pieces[differ], return_index=True)
            clashes = dict(self._describe(scales, index) for index in differ[first_of_each_piece])
            raise RefusedError(
                "there is room for one scale where the trainer has several:\n  "
                + some(list(clashes.values()), separator="\n  ")
                + "\nregrid=True requantizes such tensors; unquantized ones are quantized with one scale"
            )

    def _describe(self, scales: np.ndarray, index: int) -> tuple[str, str]:
        """The name of the tensor of a scale that differs, and a line on it."""
        first = self._firsts[index]
        name, other = (self._names[self._pieces[each]] for each in (index, first))
        rival = "another of its shards" if other == name else other
        return name, f"{name} has {scales[index]:.9g}, and {rival} {scales[first]:.9g}"

    def forget(self) -> None:
        """The next update needs its own."""
        self._scales.clear()
