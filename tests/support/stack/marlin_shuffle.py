"""Marlin's shuffle in Triton, against the same in torch."""

import itertools

import torch


def _launches():
    """The arguments of each variant of the Triton kernel, on widths that do and do not fill its programs."""
    from fp8sync.adapters.serving.kernel_layouts import marlin_tiles

    table = torch.randperm(256).to(torch.uint8)
    variants = [(tiling, None) for tiling in (*marlin_tiles.VALUES.values(), marlin_tiles.SCALES)]
    for (tiling, lookup), undo in itertools.product([*variants, (marlin_tiles.SCALES, table)], (False, True)):
        for width in (256, 128 + 3 * tiling.width):
            plain, tiled = torch.randint(256, (2, 2, 128, width), dtype=torch.uint8)
            yield plain, tiled, tiling, lookup, undo


def triton_equals_torch(device):
    from fp8sync.adapters.serving.kernel_layouts import marlin_gpu, marlin_tiles

    for plain, tiled, tiling, table, undo in _launches():
        found = [each.to(device, copy=True) for each in (plain, tiled)]
        marlin_tiles._move_with_torch(plain, tiled, tiling, table, undo)
        marlin_gpu.move(*found, tiling, None if table is None else table.to(device), undo)
        assert torch.equal(found[0].cpu(), plain) and torch.equal(found[1].cpu(), tiled), (tiling, undo)
        if not undo:
            _assert_a_flipped_bit_differs(*found, tiling, None if table is None else table.to(device))


def _assert_a_flipped_bit_differs(plain, tiled, tiling, table):
    from fp8sync.adapters.serving.kernel_layouts import marlin_gpu

    assert not marlin_gpu.differs(plain, tiled, tiling, table)
    for place, bit in [(0, 0x01), (tiled.numel() - 1, 0x80), (tiled.numel() // 3, 0x10)]:
        tiled.view(-1)[place] ^= bit
        assert marlin_gpu.differs(plain, tiled, tiling, table), (tiling, place)
        tiled.view(-1)[place] ^= bit
