"""A source's quantized tensors in BF16, a band at a time, for those that an export stores in another format."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from msgspec.structs import replace

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ALIGNED, BF16, Region, TensorSpec
from fp8sync.bridge.kernels.values import decode
from fp8sync.bridge.layout import Feed, Held, Layout, Place
from fp8sync.bridge.plan.catalog import Catalog, Entry


def decoded_catalog(catalog: Catalog) -> Catalog:
    entries = [
        Entry(TensorSpec(spec.name, spec.shape, BF16), [replace(share, grid=ALIGNED) for share in entry.shares])
        for entry in catalog.entries
        if (spec := entry.spec).format.block
    ]
    return Catalog(entries, catalog.groups)


def decoded_layout(layout: Layout, bands: Sequence[Region]) -> Layout:
    """A layout of these parts of `layout`, each in a fed buffer of its own."""
    by_name = defaultdict(list)
    for held in layout.held:
        by_name[held.spec.name].append(held)
    sources = []
    for band in bands:
        held = next(held for held in by_name[band.spec.name] if held.box.overlap(band.box) == band.box)
        if layout.fed_buffers(held) or Region(held.spec, band.box).splits_a_block:
            raise InputError(f"{held.spec.name} cannot be converted from {held.spec.format} as this source holds it")
        sources.append(held.part(band.box))
    buffers = layout.locate().buffers

    def make(wanted: Collection[int], _: object) -> Iterator[tuple[int, torch.Tensor]]:
        for index in wanted:
            yield index, decode(sources[index], buffers).bfloat16().contiguous()

    fed = [Held.at(band, [Place(index, 0, band.box.cols * BF16.itemsize)]) for index, band in enumerate(bands)]
    return Layout(fed, list, layout.device, feed=Feed(range(len(bands)), make))
