"""A stream of named tensors as a source: the way in for a trainer that has no adapter, and can only gather."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch
import torch.distributed as dist

from fp8sync.adapters.schemes import Stored, pair
from fp8sync.adapters.views import indexed_device, require_plain
from fp8sync.bridge.errors import InputError, some
from fp8sync.bridge.formats import dtype_name
from fp8sync.bridge.interfaces import Source, recipe_of
from fp8sync.bridge.layout import Feed, Held, Layout
from fp8sync.bridge.plan.catalog import MAX_NAME_LENGTH, MAX_TENSORS, MAX_TOTAL_BYTES

Stream = Callable[[], Iterable[tuple[str, torch.Tensor]]]
_PATIENCE = 1024  # bad pairs that are read past, however few good ones there were


class StreamSource(Source):
    """`stream()` yields whole tensors under checkpoint names, one at a time. None is kept once the next is asked for.

    It runs to its end once in each sync, on every rank, so it may gather. One more pass, in the first call, learns the
    names and shapes, and one more in each finds the largest values if the engine's scales span whole rows or matrices.
    Ranks that yield the same tensor share the sending, and each keeps only its share, in the form
    in which it travels. `device` is where that is kept and quantized, by default that of the first tensor.
    """

    def __init__(
        self,
        stream: Stream,
        *,
        group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        files: Mapping[str, bytes] | None = None,
        power_of_two: bool = True,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        if not callable(stream):
            raise InputError("a stream is read anew in each sync: pass the function that makes it, not its result")
        self.group = group
        self.power_of_two = power_of_two
        self.compute_dtype = compute_dtype
        recipe_of(self)  # refuses a type that is none to compute in
        self._stream = stream
        self._device = None if device is None else indexed_device(device)
        self._files = files or {}
        self._stored: dict[str, Stored] = {}
        self._layout: Layout | None = None

    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = self._learn()
        return self._layout

    def files(self) -> Mapping[str, bytes]:
        return self._files

    def _pairs(self) -> Iterator[tuple[str, torch.Tensor, Stored]]:
        """A bad pair is raised only at the stream's end, since other ranks may be gathering with this one."""
        seen: set[str] = set()
        errors: list[InputError] = []
        size = 0
        for name, tensor in self._stream():
            try:
                _require_usable(name, tensor, seen)
            except InputError as error:
                errors.append(error.with_traceback(None))
                if len(errors) > max(len(seen), _PATIENCE):  # it may be going round in circles
                    break
                continue
            seen.add(name)
            size += tensor.nbytes
            if len(seen) > MAX_TENSORS or size > MAX_TOTAL_BYTES:
                limits = f"{MAX_TENSORS:,} tensors or {MAX_TOTAL_BYTES >> 40} TiB"
                raise InputError(f"the stream has passed the limit of {limits} at {name}: does it never end?")
            yield name, tensor, Stored(tuple(tensor.shape), dtype_name(tensor.dtype))
            del tensor  # before the next is made
        if errors:
            raise errors[0]

    def _learn(self) -> Layout:
        self._stored = {}
        for name, tensor, stored in self._pairs():
            self._device = self._device or tensor.device
            self._stored[name] = stored
        if self._device is None or not self._stored:
            raise InputError("the stream is empty")
        buffers = {name: index for index, name in enumerate(self._stored)}
        held = []
        for spec in pair(self._stored):
            held += Held.as_in_files(spec, [(buffers[each.name], 0) for each in spec.file_tensors])
        return Layout(held, list, self._device, feed=Feed(range(len(buffers)), self._make, is_collective=True))

    def _make(self, wanted: Collection[int], _: object) -> Iterator[tuple[int, torch.Tensor]]:
        """A stream that has changed is still read to its end, since other ranks may be gathering with this one."""
        due = {name: index for index, name in enumerate(self._stored)}
        changed = []
        for name, tensor, stored in self._pairs():
            index = due.pop(name, None)
            if index is None or stored != self._stored[name]:
                changed.append(name)
            elif index in wanted:
                yield index, tensor.detach().to(self._device).contiguous()
            del tensor
        if changed or due:
            raise InputError(f"the stream has changed in {some([*changed, *due])}: make a new StreamSource")


def _require_usable(name: str, tensor: torch.Tensor, seen: Collection[str]) -> None:
    require_plain(name, tensor)
    if name in seen:
        raise InputError(f"the stream yields {name} twice")
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"{name[:40]}... has {len(name):,} characters; the limit is {MAX_NAME_LENGTH:,}")
