"""What a store holds of the trainer's tensors, and which rank writes each rectangle."""

from collections.abc import Sequence
from typing import NamedTuple

from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.quantization import is_master, served_layers
from fp8sync.bridge.formats import ALIGNED, BF16, Format, Region, TensorSpec
from fp8sync.bridge.plan.catalog import Catalog, Entry


class Wanted(NamedTuple):
    """What the user has asked a store to hold. With nothing, that is the weights as the trainer computes with them."""

    choice: Choice
    ignore: Sequence[str]


def stored_specs(specs: Sequence[TensorSpec], wanted: Wanted, compute_dtype: str | None) -> list[TensorSpec]:
    compute_dtype = BF16.dtype if wanted.choice.is_unquantized else compute_dtype
    formats = {spec.name: Format(compute_dtype) for spec in specs if compute_dtype and is_master(spec)}
    if wanted.choice != Choice() or wanted.ignore:
        layers = served_layers(specs, wanted.ignore, wanted.choice)
        for name, group in layers.groups.items():
            for spec in group.values():
                if name in layers.formats or spec.format.block:
                    formats[spec.name] = layers.formats.get(name, BF16)
    return [
        spec
        if formats.get(spec.name, spec.format) == spec.format
        else TensorSpec(spec.name, spec.shape, formats[spec.name])
        for spec in specs
    ]


def regions_of(rank: int, catalog: Catalog, specs: Sequence[TensorSpec]) -> list[Region]:
    """What a rank writes: its own shares, so that no weight has to travel."""
    regions = []
    for entry, spec in zip(catalog.entries, specs, strict=True):
        if _keeps_its_cuts(entry, spec):
            own = (share for share in entry.shares if share.sender == rank)
            regions += [Region(spec, share.box, share.grid if spec == entry.spec else ALIGNED) for share in own]
        elif entry.shares[0].sender == rank:
            regions.append(Region(spec, spec.box))
    return regions


def _keeps_its_cuts(entry: Entry, spec: TensorSpec) -> bool:
    """A tensor that gets new blocks can only be cut between them."""
    if spec == entry.spec or not spec.format.block:
        return True
    return all(spec.format.grid_at(share.box.top, share.box.left) == ALIGNED for share in entry.shares)
