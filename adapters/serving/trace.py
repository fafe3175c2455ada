"""Learning where each tensor goes, by running the engine's loaders from meta tensors into meta twins of the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp8sync.adapters.rectangles import View, through_copy
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.adapters.serving.packing import Packing
from fp8sync.adapters.serving.twins import Fill, Target, Write, twins_installed
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import BF16, DTYPES, E2M1, TensorSpec
from fp8sync.bridge.interfaces import Pulse

_aten = torch.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_CONSTANTS = {_aten.zeros_like.default: 0, _aten.new_zeros.default: 0, _aten.ones_like.default: 1}
_MOST_REJECTED = 2048  # each takes calls of its own to find


class _Origin(NamedTuple):
    """What the storage of `tensor` holds of one of the trainer's tensors."""

    spec: TensorSpec
    tensor: torch.Tensor  # keeps the storage, and so its key, alive
    copy_of: View | None = None  # set if it is a contiguous copy of this view of the trainer's tensor
    computed: bool = False


class _Join(NamedTuple):
    """The result of a `cat` of the trainer's tensors."""

    tensor: torch.Tensor
    dim: int
    parts: Sequence[torch.Tensor]


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Touches(TorchFunctionMode):
    """Notes each tensor that code looks at, even if only for its shape."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors += [value for value in args if isinstance(value, torch.Tensor)]
        return func(*args, **kwargs or {})


class Trace(TorchDispatchMode):
    """Records what the loaders do with the `offered` tensors. No live memory is touched.

    Only weights are traced: the places of their scales follow by arithmetic.

    The views of a tensor that has one of the `packings` count its packed bytes.
    """

    def __init__(
        self,
        model: EngineModel,
        offered: Sequence[TensorSpec],
        pulse: Pulse,
        packings: Mapping[str, Packing] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.packings = dict(packings or {})
        self.reads: dict[str, list[View]] = defaultdict(list)  # what the loaders took of each tensor
        self.computed: list[str] = []  # tensors on which a loader did more than slice and copy
        self.rejected: dict[str, str] = {}  # tensors for which the loaders have no place, with shape and error
        self.zeroed: set[str] = set()  # tensors that a loader replaced by zeros, as a bias that another rank adds
        self.rebound: list[str] = []  # attributes that a loader set to a tensor
        self._pulse = pulse
        self._origins: dict[int, _Origin] = {}
        self._constants: dict[int, tuple[float, torch.Tensor]] = {}
        self._joins: dict[int, _Join] = {}
        self._current: TensorSpec | None = None
        self._has_read_a_number = False  # of a weight, since the loader was given the current one
        with twins_installed(model, self.rebound) as self.targets:
            with torch._C.DisableTorchFunction():
                self._by_storage = {_storage(target.twin): target for target in self.targets}
            self._prepare()
            with self:
                self._load(model, list(offered))
        self._origins.clear()
        self._constants.clear()
        self._joins.clear()
        for target in self.targets:  # a tensor that was fed again has been recorded again
            target.writes = list(dict.fromkeys(target.writes))

    def _prepare(self) -> None:
        """For subclasses: the twins are in the model, and no loader has run."""

    def source_of(self, tensor: torch.Tensor) -> tuple[TensorSpec, View]:
        """While a loader runs: the trainer's tensor that `tensor` comes from, and if possible the part of it."""
        origin = self._origins[_storage(tensor)]
        return origin.spec, self._in_original(origin, View.of(tensor)) or View.of(tensor)

    def include_draft(self, draft: "Trace", own: list[Target]) -> None:
        """Add the targets that a draft model does not share with this one."""
        self.targets += own
        taken = {write.source.name for target in own for write in target.writes}
        for name in taken:
            self.reads[name] += draft.reads[name]
            self.rejected.pop(name, None)
            if name in draft.packings:
                self.packings[name] = draft.packings[name]
        self.computed += [name for name in draft.computed if name in taken]

    def _load(self, model: EngineModel, offered: list[TensorSpec]) -> None:
        """A loader stops at a name that it does not know, and may have read ahead. Halving finds each such name."""
        batches = [offered]
        while batches:
            batch = batches.pop()
            try:
                model.load(self._feed(batch))
            except RefusedError:
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"[:300]
                suspects = [spec for spec in batch if spec.name not in self.reads]
                if len(batch) == 1 or not suspects:
                    self._refuse_if_misfit(model, batch[0] if len(batch) == 1 else self._current or batch[-1])
                if not suspects or len(self.rejected) == _MOST_REJECTED:
                    last = batch[-1].name, f"{list(batch[-1].shape)}: {reason}"
                    name, reason = next(iter(self.rejected.items()), last)
                    raise RefusedError(f"the engine cannot load {name} {reason}") from error
                if len(batch) == 1:
                    self.rejected[batch[0].name] = f"{list(batch[0].shape)}: {reason}"
                else:
                    middle = len(suspects) // 2
                    batches += filter(None, (suspects[middle:], suspects[:middle]))

    def _feed(self, specs: Sequence[TensorSpec]) -> Iterator[tuple[str, torch.Tensor]]:
        for spec in specs:
            packing = self.packings.get(spec.name)
            if packing:
                spec = packing.packed
            elif spec.format.dtype == E2M1:  # the engine takes it in another format, so one element for each value
                spec = TensorSpec(spec.name, spec.shape, BF16)
            self._current, self._has_read_a_number = spec, False
            tensor = torch.empty(spec.shape, dtype=DTYPES[spec.format.dtype], device="meta")
            self._origins[_storage(tensor)] = _Origin(spec, tensor)
            self._pulse()
            if packing:
                yield spec.name + packing.suffix, tensor.mT if packing.is_flipped else tensor
            else:
                yield spec.name, tensor

    def _refuse_if_misfit(self, model: EngineModel, spec: TensorSpec) -> None:
        """`spec` has failed to load. If the loader gets as far as holding it against a parameter, it has a place."""
        touches = _Touches()
        try:
            with touches:
                model.load(self._feed([spec]))
        except Exception as error:
            with torch._C.DisableTorchFunction():
                keys = list(map(_storage, touches.tensors))
            targets = [self._by_storage[key] for key in keys if key in self._by_storage]
            if targets and not self._origins.keys().isdisjoint(keys):
                raise _misfit(spec, targets[-1], str(error)) from error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is _aten.empty.memory_format:
            return func(*args, **kwargs)
        if func is _aten.copy_.default and (target := self._by_storage.get(_storage(args[0]))):
            self._record_copy(target, args[0], args[1])
            return args[0]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        targets = [self._by_storage[key] for key in map(_storage, tensors) if key in self._by_storage]
        sources = [tensor for tensor in tensors if _storage(tensor) in self._origins]
        if targets and func in (_aten.fill_.Scalar, _aten.zero_.default):
            if self._has_read_a_number:  # the value may come from the weight
                self._note_computed(targets[0])
            else:
                targets[0].fills.append(Fill(View.of(args[0]), args[1] if len(args) > 1 else 0))
            return args[0]
        if func in _CONSTANTS:
            if func is _aten.zeros_like.default:
                self.zeroed.update(self._origins[_storage(tensor)].spec.name for tensor in sources)
            result = func(*args, **kwargs)
            self._constants[_storage(result)] = _CONSTANTS[func], result
            return result
        for tensor in tensors:  # the operation may change it
            self._constants.pop(_storage(tensor), None)
        if not (sources or targets):
            return func(*args, **kwargs)
        if func in _COPIES and sources and (copy := self._plain_copy(args[0], kwargs)) is not None:
            return copy
        if func is _aten.cat.default and len(sources) == len(tensors) and len({each.dtype for each in sources}) == 1:
            return self._join(*args, **kwargs)
        return self._compute(func, args, kwargs, sources, targets)

    def _join(self, parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        """Stands for `cat`. If the result is only copied whole, each part is copied. Else they were computed on."""
        result = torch.cat(list(parts), dim)
        self._joins[_storage(result)] = _Join(result, dim, parts)
        self._origins[_storage(result)] = _Origin(self._origins[_storage(parts[0])].spec, result, computed=True)
        return result

    def _record_copy(self, target: Target, written: torch.Tensor, read: torch.Tensor) -> None:
        origin = self._origins.get(_storage(read))
        if origin is None:
            if constant := self._constants.get(_storage(read)):
                target.fills.append(Fill(View.of(written), constant[0]))
            else:
                self._note_computed(target)
            return
        view = View.of(read)
        join = self._joins.get(_storage(read))
        if join and view == View.of(join.tensor) and read.shape == written.shape:
            places = written.split([part.shape[join.dim] for part in join.parts], join.dim)
            for place, part in zip(places, join.parts, strict=True):
                self._record_copy(target, place, part)
            return
        if view.shape != View.of(written).shape:
            raise _misfit(origin.spec, target, f"it takes {list(written.shape)} of it, not {list(read.shape)}")
        original = self._in_original(origin, view)
        narrowed = read.dtype not in (DTYPES[origin.spec.format.dtype], written.dtype, torch.float32)
        if original is None or narrowed:
            self._note_read(read)
            self.computed.append(origin.spec.name)
            target.computed = True
        else:
            self.reads[origin.spec.name].append(original)
        target.writes.append(Write(origin.spec, original or view, View.of(written)))

    @staticmethod
    def _in_original(origin: _Origin, view: View) -> View | None:
        """`view` in terms of the trainer's own tensor, if it is a strided part of that."""
        if origin.computed:
            return None
        return view if origin.copy_of is None else through_copy(view, origin.copy_of)

    def _plain_copy(self, tensor: torch.Tensor, options: dict[str, Any]) -> torch.Tensor | None:
        """Stands for `contiguous()`, `clone()` or `to()`, which move values and leave them as they are."""
        origin = self._origins[_storage(tensor)]
        original = self._in_original(origin, View.of(tensor))
        if original is None or tensor.dtype != DTYPES[origin.spec.format.dtype]:
            return None
        copy = torch.empty(tensor.shape, dtype=options.get("dtype") or tensor.dtype, device="meta")
        self._origins[_storage(copy)] = _Origin(origin.spec, copy, original)
        return copy

    def _compute(self, func: Any, args: Any, kwargs: Any, sources: list[torch.Tensor], targets: list[Target]) -> Any:
        """Any other operation on a weight. Its results count as made from the first of the trainer's tensors."""
        specs = [self._origins[_storage(tensor)].spec for tensor in sources]
        self.computed += [spec.name for spec in specs]
        for tensor in sources:
            self._note_read(tensor)
        for target in targets:
            self._note_computed(target)
        if func is _aten._local_scalar_dense.default:
            self._has_read_a_number = True
            return 1.0
        if func is _aten.copy_.default and not args[0].is_meta:  # into a tensor that the loader has just made
            return args[0]
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result) if specs else ():
            if isinstance(tensor, torch.Tensor) and _storage(tensor) not in self._by_storage:
                self._origins[_storage(tensor)] = _Origin(specs[0], tensor, computed=True)
        return result

    def _note_read(self, tensor: torch.Tensor) -> None:
        origin = self._origins[_storage(tensor)]
        if join := self._joins.pop(_storage(tensor), None):
            for part in join.parts:
                self.computed.append(self._origins[_storage(part)].spec.name)
                self._note_read(part)
        if not origin.computed:  # else its reads were noted when it was made
            view = self._in_original(origin, View.of(tensor)) or origin.copy_of
            assert view is not None
            self.reads[origin.spec.name].append(view)

    def _note_computed(self, target: Target) -> None:
        target.computed = True
        self.computed += [write.source.name for write in target.writes]
        if not target.writes and self._current:
            self.computed.append(self._current.name)


def _misfit(spec: TensorSpec, target: Target, detail: str) -> RefusedError:
    size = f"{list(target.twin.shape)} on this rank"
    if (vocabulary := getattr(target.module, "org_vocab_size", None)) is not None:
        size += f", for a vocabulary of {vocabulary}"
    return RefusedError(
        f"the trainer's {spec.name} {list(spec.shape)} does not fit the engine's {target.name}, which is {size}"
        + (f" ({detail[:300]})" if detail else "")
        + ". Start the engine from the trainer's config.json"
    )
