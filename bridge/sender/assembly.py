"""What all of a source's ranks hold, for work that needs no engine."""

import contextlib
from collections.abc import Iterator

from fp8sync.bridge.formats import Region, TensorSpec
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import Catalog, build_catalog
from fp8sync.bridge.sender.agreement import Team


@contextlib.contextmanager
def assembled(source: Source, options: Options) -> Iterator[tuple[Team, Layout, Catalog]]:
    """Collective. An error inside the block is raised on every rank."""
    with contextlib.closing(Team(source.group, options.network, options.timeout)) as team, team.together():
        layout = source.layout()
        regions = [held.region for held in layout.held]
        yield team, layout, team.agree(regions, list[Region], build_catalog, Catalog, lambda: None)


def gather_specs(source: Source) -> list[TensorSpec]:
    with assembled(source, Options()) as (_, _, catalog):
        return [entry.spec for entry in catalog.entries]
