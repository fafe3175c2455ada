"""Learning what a conversion of named tensors does, by running it on meta tensors.

Slices, transposes and concatenations become moves of rectangles, which need no copy and apply to shards too.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fp8sync.adapters.rectangles import NotInPlace, View, rectangles
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import Box, matrix

Conversion = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


class RectangleMove(NamedTuple):
    """The rectangle `box` of the tensor `source` lands with its corner at `top` and `left`."""

    source: str
    box: Box
    top: int = 0
    left: int = 0
    transposed: bool = False

    def landing(self, part: Box) -> Box:
        """Where `part` of `box` lands."""
        inner = Box(
            part.top - self.box.top, part.left - self.box.left, part.bottom - self.box.top, part.right - self.box.left
        )
        if self.transposed:
            inner = inner.transposed()
        return Box(self.top + inner.top, self.left + inner.left, self.top + inner.bottom, self.left + inner.right)


class Result(NamedTuple):
    """One tensor that a conversion gives."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    moves: list[RectangleMove] | None  # None: it is no move of rectangles, and must be computed


class Learned(NamedTuple):
    results: dict[str, Result]
    operands: list[str]  # the sources that the computed results are made from


def learn(convert: Conversion, tensors: Mapping[str, Any]) -> Learned:
    """What `convert` makes of tensors like these. Only their shapes and types are read."""
    with torch.inference_mode(False):  # in inference mode, tensors do not count the writes to them
        sources = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}
        recorder = _Recorder(sources)
        with recorder:
            converted = convert(dict(sources))
    for name, source in sources.items():
        if source._version:
            raise InputError(f"saving {name} would change it in place")
    results = {name: Result(tuple(t.shape), t.dtype, recorder.moves_of(t)) for name, t in converted.items()}
    moved: Counter[str] = Counter()
    for result in results.values():
        for move in result.moves or ():
            moved[move.source] += move.box.rows * move.box.cols
    operands = [name for name, source in sources.items() if moved[name] < source.numel()]
    if operands and all(result.moves is not None for result in results.values()):
        raise InputError(f"part of {operands[0]} would not be saved under any name")
    return Learned(results, operands)


class _Recorder(TorchFunctionMode):
    """Keeps results as views of their sources where it can, and remembers what was concatenated."""

    def __init__(self, sources: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._sources = {id(source): (name, source) for name, source in sources.items()}
        # Each entry holds its result, so that no other tensor gets the same id.
        self._joined: dict[int, tuple[torch.Tensor, list[torch.Tensor], int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.contiguous:
            return args[0]
        if func is torch.Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            return args[0].reshape(*args[1:])  # its input may have been meant to be contiguous
        result = func(*args, **kwargs)
        if func is torch.cat and args:
            along = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            self._joined[id(result)] = result, list(args[0]), along % result.dim()
        return result

    def moves_of(self, tensor: torch.Tensor) -> list[RectangleMove] | None:
        """The moves that fill `tensor`, or None if it takes more than moves."""
        if id(tensor) in self._joined:
            return self._moves_of_joined(*self._joined[id(tensor)])
        base = tensor if tensor._base is None else tensor._base
        if id(base) not in self._sources or base.dtype != tensor.dtype:
            return None
        name, source = self._sources[id(base)]
        whole = matrix(tuple(source.shape))
        return [RectangleMove(name, whole)] if tensor is source else _moves_of_view(tensor, name, whole.cols)

    def _moves_of_joined(
        self, result: torch.Tensor, parts: list[torch.Tensor], along: int
    ) -> list[RectangleMove] | None:
        side_by_side = along == result.dim() - 1
        if result._version or not (side_by_side or along == 0):
            return None
        moves = []
        top = left = 0
        for part in parts:
            inner = self.moves_of(part)
            if inner is None or part.dtype != result.dtype:
                return None
            moves += [move._replace(top=move.top + top, left=move.left + left) for move in inner]
            size = matrix(tuple(part.shape))
            if side_by_side:
                left += size.cols
            else:
                top += size.rows
        if result.dim() > 2 and not all(_in_one_matrix(move, result.shape[-2]) for move in moves if move.transposed):
            return None
        return moves


def _in_one_matrix(move: RectangleMove, rows: int) -> bool:
    landing = move.landing(move.box)
    return landing.top // rows == (landing.bottom - 1) // rows


def _moves_of_view(view: torch.Tensor, source: str, width: int) -> list[RectangleMove] | None:
    """At most one move for each matrix of `view`, which looks into a contiguous tensor whose rows are `width` long."""
    cols = matrix(tuple(view.shape)).cols
    written = View.of(torch.empty(view.shape, device="meta"))
    moves = []
    try:
        for box, offset, stride, transposed in rectangles(View.of(view), written, width, math.prod(view.shape[:-2])):
            landing = box.transposed() if transposed else box
            top, left = divmod(offset, cols)
            if left + landing.cols > cols or (landing.rows > 1 and stride != cols):
                return None
            moves.append(RectangleMove(source, box, top, left, transposed))
    except NotInPlace:
        return None
    return moves
